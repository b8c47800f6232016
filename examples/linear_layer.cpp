// A linear layer, y = x @ weight.T + bias, with the weight packed once.
#include <array>
#include <cstdint>
#include <cstdlib>
#include <iostream>

#include "slantile/slantile.hpp"

namespace st = slantile;

int main() try {
  constexpr int64_t kTokens = 2;
  constexpr int64_t kInputs = 3;
  constexpr int64_t kOutputs = 2;
  const std::array<float, kTokens* kInputs> x = {1, 2, 3, 4, 5, 6};
  const std::array<float, kOutputs* kInputs> weight = {1, 0, -1, 2, 2, 2};
  const std::array<float, kOutputs> bias = {10, 20};
  std::array<float, kTokens * kOutputs> y{};

  const st::PackedMatrix packed = st::pack(
      st::ConstMatrix::row_major(weight.data(), st::DType::f32, kOutputs, kInputs).transposed());
  st::matmul(st::ConstMatrix::row_major(x.data(), st::DType::f32, kTokens, kInputs), packed,
             st::Matrix::row_major(y.data(), st::DType::f32, kTokens, kOutputs),
             {.bias = st::ConstVector::contiguous(bias.data(), st::DType::f32, kOutputs)});

  std::cout << "on " << st::info().isa << ":\n"
            << y[0] << ' ' << y[1] << '\n'
            << y[2] << ' ' << y[3] << '\n';
  return y == decltype(y){8, 32, 8, 50} ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
