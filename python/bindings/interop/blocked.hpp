#pragma once

#include "interop/array.hpp"

namespace slantile::python {

/// Works as `import_array` does, and also takes an NzMatrix or a PackedMatrix.
Array import_matrices(nb::handle object, std::string_view name, Device& device,
                      Access access = Access::read);

}  // namespace slantile::python
