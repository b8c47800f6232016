// Links the real CUDA back end and calls it once. Without a GPU that must be an ordinary error.
#include <iostream>

#include "slantile/slantile.hpp"

int main() {
  if (!slantile::info().cuda) return 1;
  try {
    std::cout << to_string(slantile::cuda::plan({}, {.m = 4096, .k = 4096, .n = 4096})) << '\n';
  } catch (const slantile::Error& error) {
    std::cout << "The kernels compile and link. They cannot run here. " << error.what() << '\n';
    return error.kind() == slantile::Error::Kind::device ? 0 : 1;
  }
}
