// The whole C++ API.
#pragma once

#include "slantile/attention.hpp"
#include "slantile/ceiling.hpp"
#include "slantile/cuda.hpp"
#include "slantile/decoder.hpp"
#include "slantile/dist.hpp"
#include "slantile/dot.hpp"
#include "slantile/error.hpp"
#include "slantile/formats.hpp"
#include "slantile/masked.hpp"
#include "slantile/matmul.hpp"
#include "slantile/pack.hpp"
#include "slantile/plan.hpp"
#include "slantile/quant.hpp"
#include "slantile/rowwise.hpp"
#include "slantile/runtime.hpp"
#include "slantile/tile_order.hpp"
