// Communicators over Python objects, so that the extension links to neither MPI nor torch. Their
// methods are called without the GIL, from any thread.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "slantile/communicator.hpp"

namespace slantile::python {

/// Wraps an mpi4py communicator that carries no other messages.
std::unique_ptr<dist::Communicator> mpi4py_communicator(nanobind::handle comm,
                                                        bool threads_may_call);

/// Wraps an object that moves its messages by itself, as TorchTransport in slantile.dist does.
std::unique_ptr<dist::Communicator> object_communicator(nanobind::handle transport);

}  // namespace slantile::python
