// Everything that a test file needs. docs/testing.md describes the rigs.
#pragma once

#include <gtest/gtest.h>

#include "rig/cases.hpp"
#include "rig/memory.hpp"
#include "rig/operand.hpp"
#include "rig/process.hpp"
#include "rig/product.hpp"
#include "rig/reference.hpp"
#include "rig/values.hpp"
#include "slantile/slantile.hpp"
