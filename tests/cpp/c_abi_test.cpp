// That each argument of the C ABI arrives. What the operators do with it is tested elsewhere.
#include <thread>

#include "rig/c_views.hpp"
#include "rig/quant.hpp"
#include "rig/rig.hpp"

namespace slantile::rig {
namespace {

template <class Function, class... Arguments>
testing::AssertionResult succeeds(Function function, Arguments... arguments) {
  const auto call = [&](const slantile_stream* stream) { return function(stream, arguments...); };
  return testing::AssertionResult(on_stream(call) == SLANTILE_OK) << slantile_last_error();
}

testing::AssertionResult fails(slantile_status status, slantile_status expected,
                               std::string_view words) {
  const std::string_view message = slantile_last_error();
  return testing::AssertionResult(status == expected && message.find(words) != message.npos)
         << "status " << status << ": " << message;
}

/// Small integers, whose sums are exact on any back end.
Values counting(int64_t rows, int64_t cols, int64_t period) {
  Values values(rows, cols);
  for (int64_t i = 0; i < rows * cols; ++i) values.data[i] = static_cast<float>(i % period - 2);
  return values;
}

slantile_batch split(slantile_matrix tall, int64_t count) {
  tall.rows /= count;
  return {tall, count, tall.rows * tall.row_stride};
}

class COperators : public testing::Test {
 protected:
  const Values a = counting(6, 5, 7);
  const Values b = counting(5, 19, 11);
  const Input in_a{a, DType::bf16};
  const Input in_b{b, DType::bf16, Storage::col};
  const Input in_bias{counting(1, 19, 5), DType::f16};
  const slantile_vector bias = to_c(in_bias.vector());
  const Values ones = Values(6, 19, 1);
  const Output out{ones, DType::f32};
  const Epilogue epilogue{.alpha = 0.5F, .beta = 3, .bias = in_bias.values(), .out = ones};
};

TEST_F(COperators, Matmul) {
  EXPECT_TRUE(succeeds(slantile_matmul,
                       slantile_row_major(in_a.view().data, SLANTILE_BF16, 6, 5, 5),
                       slantile_col_major(in_b.view().data, SLANTILE_BF16, 5, 19, 5),
                       to_c(out.view()), &bias, 0.5F, 3.0F, nullptr));
  EXPECT_TRUE(out.holds(reference_matmul(a, b, epilogue)));
}

TEST_F(COperators, BatchesOfPointersListsAndStrides) {
  const std::array<const void*, 2> pointers{in_a.view().at(3, 0), in_a.view().at(0, 0)};
  const std::array list{to_c(out.view().block(3, 0, 3, 19)), to_c(out.view().block(0, 0, 3, 19))};
  const slantile_batch all_a{split(to_c(in_a.view()), 2).first, 2, 0, pointers.data()};
  EXPECT_TRUE(succeeds(slantile_batch_matmul, all_a, split(to_c(in_b.view()), 1),
                       slantile_batch{.count = 2, .list = list.data()}, &bias, 0.5F, 3.0F,
                       nullptr));
  EXPECT_TRUE(out.holds(reference_matmul(a, b, epilogue)));
}

TEST_F(COperators, MaskedBmm) {
  const std::array<int32_t, 6> numbers{1, 3, 19, 4, 2, 5};
  const slantile_vector rows = slantile_contiguous(&numbers[0], SLANTILE_I32, 2);
  const slantile_vector cols = slantile_contiguous(&numbers[2], SLANTILE_I32, 2);
  const slantile_vector depths = slantile_contiguous(&numbers[4], SLANTILE_I32, 2);
  const std::array<uint8_t, 6> flags{1, 0, 0, 1, 1, 1};
  const slantile_matrix mask = slantile_row_major(flags.data(), SLANTILE_BOOL, 2, 3, 3);
  for (const slantile_valid& valid :
       {slantile_valid{nullptr, &rows, &cols, &depths, 0}, {&mask, nullptr, &cols, &depths, 1}}) {
    const Output result(ones, DType::f32);
    EXPECT_TRUE(succeeds(slantile_masked_bmm, split(to_c(in_a.view()), 2),
                         split(to_c(in_b.view()), 1), split(to_c(result.view()), 2), &valid, 2.0F,
                         1.0F, nullptr));
    Values expected(6, 19, valid.zero_invalid != 0 ? 0 : 1);
    const Epilogue scaled{.alpha = 2, .beta = 1, .out = ones};
    expected.paste(0, 0, reference_matmul(a.block(0, 0, 1, 2), b.block(0, 0, 2, 19), scaled));
    expected.paste(3, 0, reference_matmul(a.block(3, 0, 3, 5), b.block(0, 0, 5, 4), scaled));
    EXPECT_TRUE(result.holds(expected));
  }
}

TEST_F(COperators, GroupedMatmul) {
  const Values experts = counting(10, 19, 13);
  const Input in_experts(experts, DType::bf16);
  const std::array<int64_t, 2> sizes{1, 3};
  EXPECT_TRUE(
      succeeds(slantile_grouped_matmul, to_c(in_a.view()), split(to_c(in_experts.view()), 2),
               slantile_contiguous(sizes.data(), SLANTILE_I64, 2), to_c(out.view()), 1, nullptr));
  Values expected(6, 19);
  expected.paste(0, 0, reference_matmul(a.block(0, 0, 1, 5), experts.block(0, 0, 5, 19)));
  expected.paste(1, 0, reference_matmul(a.block(1, 0, 3, 5), experts.block(5, 0, 5, 19)));
  EXPECT_TRUE(out.holds(expected));
}

TEST_F(COperators, Dot) {
  const std::array<float, 5> x{1, kNaN, 2, kNaN, 3};
  const std::array<float, 3> y{100, 10, 1};
  float result = 0;
  EXPECT_TRUE(succeeds(slantile_dot, 3, x.data(), -2, y.data(), 1, SLANTILE_F32, &result));
  EXPECT_EQ(result, 321);
}

TEST_F(COperators, PackedAndNz) {
  int64_t bytes = 0;
  ASSERT_EQ(slantile_nz_bytes(SLANTILE_BF16, 19, 5, &bytes), SLANTILE_OK);
  const GuardedMemory memory(bytes, Flush::back, kPoison);
  ASSERT_EQ(slantile_to_nz(slantile_transposed(to_c(in_b.view())), memory.data()), SLANTILE_OK);
  slantile_matrix packed{};
  ASSERT_EQ(slantile_pack(to_c(in_b.view()), &packed), SLANTILE_OK);
  for (const slantile_matrix& blocked :
       {packed, slantile_transposed(slantile_nz(memory.data(), SLANTILE_BF16, 19, 5))}) {
    const Output plain(5, 19, DType::bf16);
    EXPECT_TRUE(succeeds(slantile_from_nz, blocked, to_c(plain.view())));
    EXPECT_TRUE(plain.holds(b));
  }
  slantile_free(packed.data);
}

TEST_F(COperators, QuantisedLayer) {
  const Values weights = counting(19, 6, 13);
  const Input p1(counting(3, 3, 4), DType::bf16);
  const Input p2(counting(2, 2, 5), DType::bf16);
  const Input tokens(counting(18, 2, 7), DType::bf16);
  const slantile_matrix right = to_c(p2.view());
  for (const QuantFormat format : kQuantFormats) {
    const bool is_mx = format == QuantFormat::mxfp4;
    const QuantizeOptions options{is_mx ? 1 : 0.5F, is_mx ? 7.0F : 0};
    const QuantOutput x(format, 6, 6);
    const slantile_quantized xq = slantile_quantized_rows(x.view().codes.data, x.view().scales.data,
                                                          static_cast<int>(format), 6, 6);
    EXPECT_TRUE(succeeds(slantile_flat_quant, split(to_c(tokens.view()), 6), to_c(p1.view()),
                         &right, xq, options.clip_ratio, options.dst_max, SLANTILE_FLAT_AUTO));
    const Codes x_codes = reference_quantize(
        reference_transform(tokens.values(), p1.values(), p2.values(), DType::bf16), format,
        options);
    EXPECT_TRUE(x.holds(x_codes));
    const Output values(6, 6);
    EXPECT_TRUE(succeeds(slantile_dequantize, xq, to_c(values.view())));
    EXPECT_TRUE(values.holds(reference_dequantize(x_codes)));

    const QuantOutput w(is_mx ? format : QuantFormat::int4, 19, 6);
    const slantile_quantized wq = to_c(w.view());
    EXPECT_TRUE(succeeds(slantile_quantize, to_c(Input(weights, DType::f16).view()), wq,
                         options.clip_ratio, options.dst_max));
    const Values expected = reference_quant_matmul(
        x_codes, reference_quantize(weights, w.view().format, options), in_bias.values());
    EXPECT_TRUE(succeeds(slantile_quant_matmul, xq, wq, to_c(out.view()), &bias));
    EXPECT_TRUE(out.holds(expected));

    std::array<int64_t, 2> bytes{};
    ASSERT_EQ(slantile_packed_quantized_bytes(wq.format, 19, 6, &bytes[0], &bytes[1]), SLANTILE_OK);
    const GuardedMemory codes(bytes[0], Flush::back, kPoison);
    const GuardedMemory scales(bytes[1], Flush::back, kPoison);
    slantile_packed_quantized packed{};
    ASSERT_EQ(slantile_pack_quantized(wq, codes.data(), scales.data(), &packed), SLANTILE_OK);
    const Output again(6, 19);
    EXPECT_TRUE(succeeds(slantile_packed_quant_matmul, xq, packed, to_c(again.view()), &bias));
    EXPECT_TRUE(again.holds(expected));
  }
}

using CAbi = COperators;

TEST_F(CAbi, FailuresHaveAStatusAndACauseAndWriteNothing) {
  const auto multiply = [&](slantile_matrix x, const slantile_plan* plan = nullptr) {
    return slantile_matmul(nullptr, x, to_c(in_b.view()), to_c(out.view()), nullptr, 1, 0, plan);
  };
  const void* data = in_a.view().data;
  EXPECT_TRUE(fails(multiply(to_c(in_b.view())), SLANTILE_BAD_VALUE, "a is [5, 19]"));
  EXPECT_TRUE(fails(multiply({}), SLANTILE_BAD_TYPE, "a has the type 0"));
  // 257 would pass as bfloat16 if it were cut to a byte.
  EXPECT_TRUE(fails(multiply(slantile_row_major(data, 257, 6, 5, 5)), SLANTILE_BAD_TYPE, "257"));
  EXPECT_TRUE(fails(multiply(slantile_row_major(data, SLANTILE_BF16, 6, 5, INT64_MIN)),
                    SLANTILE_BAD_VALUE, "strides"));
  const slantile_plan plan{.order = 3};
  EXPECT_TRUE(fails(multiply(to_c(in_a.view()), &plan), SLANTILE_BAD_VALUE, "plan.order is 3"));
  EXPECT_TRUE(out.holds(ones));

  slantile_matrix packed{};
  const slantile_matrix vast{data, SLANTILE_BF16, int64_t{1} << 30, int64_t{1} << 30};
  if (scale() >= 1) {  // sanitizers abort instead
    EXPECT_TRUE(fails(slantile_pack(vast, &packed), SLANTILE_NO_MEMORY, "out of memory"));
  }
  EXPECT_TRUE(fails(slantile_pack(vast, nullptr), SLANTILE_BAD_VALUE, "packed is a null pointer"));
  EXPECT_TRUE(fails(slantile_set_isa(nullptr), SLANTILE_BAD_VALUE, "name is a null pointer"));
  if (!info().cuda) {
    const slantile_stream stream{nullptr, -1};
    EXPECT_TRUE(fails(slantile_from_nz(&stream, vast, vast), SLANTILE_BAD_VALUE, "without CUDA"));
  }
}

TEST_F(CAbi, EachThreadHasItsOwnLastError) {
  ASSERT_EQ(slantile_set_num_threads(-7), SLANTILE_BAD_VALUE);
  std::thread([] {
    EXPECT_STREQ(slantile_last_error(), "");
    slantile_fail(SLANTILE_BAD_VALUE, std::string(5000, 'x').c_str());
    EXPECT_EQ(slantile_last_error(), std::string(1023, 'x'));
  }).join();
  EXPECT_TRUE(fails(slantile_set_num_threads(3), SLANTILE_OK, "-7"));
}

TEST_F(CAbi, Settings) {
  int64_t threads = 0;
  slantile_info found{};
  ASSERT_EQ(slantile_set_num_threads(3), SLANTILE_OK);
  ASSERT_EQ(slantile_set_isa("portable"), SLANTILE_OK);
  ASSERT_EQ(slantile_get_num_threads(&threads), SLANTILE_OK);
  ASSERT_EQ(slantile_get_info(&found), SLANTILE_OK);
  const Info expected = info();
  EXPECT_TRUE(threads == 3 && found.threads == 3 && found.l2_bytes == expected.l2_bytes);
  EXPECT_TRUE(found.version == expected.version && found.cache_dir == expected.cache_dir);
  EXPECT_STREQ(found.isa, "portable");
  EXPECT_TRUE(std::string_view(found.isas).ends_with(expected.isas.back()));
}

TEST_F(CAbi, QuantMatmulTakesAPlan) {
  slantile_problem problem{.m = 6,
                           .k = 8,
                           .n = 19,
                           .op = SLANTILE_OP_QUANT_MATMUL,
                           .a_format = SLANTILE_INT8,
                           .b_format = SLANTILE_INT4};
  slantile_plan plan{};
  ASSERT_EQ(slantile_get_plan(nullptr, problem, &plan), SLANTILE_OK);
  const QuantOutput x(uniform_codes(QuantFormat::int8, 6, 8, 1));
  const QuantOutput w(uniform_codes(QuantFormat::int4, 19, 8, 0x22));
  EXPECT_TRUE(succeeds(slantile_quant_matmul_with_plan, to_c(x.view()), to_c(w.view()),
                       to_c(out.view()), nullptr, &plan));
  EXPECT_TRUE(out.holds(Values(6, 19, 16)));

  plan.tile_n = 7;
  EXPECT_TRUE(fails(slantile_quant_matmul_with_plan(nullptr, to_c(x.view()), to_c(w.view()),
                                                    to_c(out.view()), nullptr, &plan),
                    SLANTILE_BAD_VALUE, "tile_n"));
  const PackedQuantized packed(w.view());
  const slantile_packed_quantized view{SLANTILE_INT4, 19, 8, packed.view().codes,
                                       packed.view().scales};
  EXPECT_TRUE(fails(slantile_packed_quant_matmul_with_plan(nullptr, to_c(x.view()), view,
                                                           to_c(out.view()), nullptr, &plan),
                    SLANTILE_BAD_VALUE, "tile_n"));

  // Other operators do not read the formats, which a program may have left unset.
  problem.b_format = -77;
  EXPECT_TRUE(fails(slantile_get_plan(nullptr, problem, &plan), SLANTILE_BAD_VALUE, "b_format"));
  problem.op = SLANTILE_OP_MATMUL;
  problem.dtype = SLANTILE_F32;
  EXPECT_EQ(slantile_get_plan(nullptr, problem, &plan), SLANTILE_OK);
}

TEST_F(CAbi, GroupedQuantMatmulAndRowLookup) {
  const QuantInput x(uniform_codes(QuantFormat::int8, 2, 8, 1));
  const QuantInput twos(uniform_codes(QuantFormat::int6, 19, 8, 2));
  const QuantInput threes(uniform_codes(QuantFormat::int6, 19, 8, 3));
  const std::array plain{to_c(twos.view()), to_c(threes.view())};
  const std::array packs{pack(twos.view()), pack(threes.view())};
  std::array<slantile_packed_quantized, 2> packed{};
  for (size_t i = 0; i < 2; ++i)
    packed[i] = {SLANTILE_INT6, 19, 8, packs[i].view().codes, packs[i].view().scales};
  int64_t code_bytes = 0;
  int64_t scale_bytes = 0;
  ASSERT_EQ(slantile_packed_quantized_bytes(SLANTILE_INT6, 19, 8, &code_bytes, &scale_bytes),
            SLANTILE_OK);
  EXPECT_TRUE(code_bytes == 768 && scale_bytes == 128);

  const std::array<int32_t, 6> numbers{1, 0, 0, 1, 1, 5};
  const slantile_vector rows = to_c(ConstVector::contiguous(numbers.data(), DType::i32, 5));
  const slantile_vector sizes = to_c(ConstVector::contiguous(&numbers[3], DType::i32, 2));
  Values expected(5, 19);
  expected.paste(0, 0, Values(1, 19, 16));
  expected.paste(1, 0, Values(1, 19, 24));
  const Output first(5, 19);
  const Output second(5, 19);
  EXPECT_EQ(slantile_grouped_quant_matmul(to_c(x.view()), plain.data(), sizes, to_c(first.view()),
                                          &rows, 1, nullptr),
            SLANTILE_OK);
  EXPECT_EQ(slantile_packed_grouped_quant_matmul(to_c(x.view()), packed.data(), sizes,
                                                 to_c(second.view()), &rows, 1, nullptr),
            SLANTILE_OK);
  EXPECT_TRUE(first.holds(expected) && second.holds(expected));
  EXPECT_TRUE(fails(slantile_grouped_quant_matmul(to_c(x.view()), nullptr, sizes,
                                                  to_c(first.view()), &rows, 1, nullptr),
                    SLANTILE_BAD_VALUE, "wq is a null"));

  const Output values(5, 8);
  EXPECT_EQ(slantile_dequantize_rows(plain[0], &rows, to_c(values.view())), SLANTILE_OK);
  EXPECT_TRUE(values.holds(Values(5, 8, 2)));
  EXPECT_EQ(slantile_packed_dequantize_rows(packed[1], &rows, to_c(values.view())), SLANTILE_OK);
  EXPECT_TRUE(values.holds(Values(5, 8, 3)));
}

TEST_F(CAbi, PlansAndTuning) {
  const slantile_problem problem{.m = 3, .k = 5, .n = 19, .dtype = SLANTILE_F16, .b_layout = 1};
  const Problem same{.m = 3, .k = 5, .n = 19, .dtype = DType::f16, .b_layout = Layout::col};
  std::array<slantile_plan, 2> plans{};
  int64_t count = 0;
  ASSERT_EQ(slantile_candidates(nullptr, problem, plans.data(), 1, &count), SLANTILE_OK);
  EXPECT_EQ(count, std::ssize(candidates(same)));
  EXPECT_TRUE(plans[0].tile_n == plan(same).tile_n && plans[1].tile_n == 0);
  EXPECT_TRUE(succeeds(slantile_matmul, to_c(in_a.view()), to_c(in_b.view()), to_c(out.view()),
                       nullptr, 1.0F, 0.0F, plans.data()));
  EXPECT_TRUE(out.holds(reference_matmul(a, b)));

  slantile_on_trial* stop = [](void* done, const slantile_trial* trial) {
    *static_cast<int64_t*>(done) = trial->done;
    return 1;
  };
  EXPECT_TRUE(
      fails(slantile_tune(nullptr, problem, stop, &count, nullptr), SLANTILE_STOPPED, "on_"));
  EXPECT_TRUE(count == 1 && !plan(same).tuned);
  slantile_on_trial* raise = [](void* /*context*/, const slantile_trial* /*trial*/) -> int {
    throw std::logic_error("from the callback");
  };
  EXPECT_TRUE(fails(slantile_tune(nullptr, problem, raise, nullptr, nullptr), SLANTILE_UNEXPECTED,
                    "from the callback"));
  ASSERT_EQ(slantile_tune(nullptr, problem, nullptr, nullptr, &plans[0]), SLANTILE_OK);
  ASSERT_EQ(slantile_get_plan(nullptr, problem, &plans[1]), SLANTILE_OK);
  EXPECT_TRUE(plan(same).tuned && plans[0].tuned == 1 && plans[1].tuned == 1);

  slantile_flat_plan flat{};
  ASSERT_EQ(slantile_get_flat_plan(9, 8, 8, 1, SLANTILE_FLAT_SPLIT, &flat), SLANTILE_OK);
  EXPECT_EQ(flat.strategy, SLANTILE_FLAT_SPLIT);
  std::vector<int64_t> turns(20);
  ASSERT_EQ(slantile_tile_order(4, 5, SLANTILE_ORDER_DIAGONAL, 4, turns.data()), SLANTILE_OK);
  EXPECT_EQ(turns, tile_order(4, 5, TileOrder::diagonal, 4));
}

TEST_F(CAbi, AFailedTransportEndsItsGroupAndIsDestroyedOnce) {
  int destroyed = 0;
  slantile_transport transport{.context = &destroyed, .rank = 2, .size = 2};
  transport.start = [](auto... /*round*/) -> const char* { return "the cable is cut"; };
  transport.finish = [](auto... /*wait*/) -> const char* { return nullptr; };
  transport.destroy = [](void* count) { ++*static_cast<int*>(count); };
  slantile_group* group = nullptr;
  EXPECT_TRUE(fails(slantile_group_create(transport, &group), SLANTILE_BAD_VALUE, "rank is 2"));
  EXPECT_EQ(destroyed, 1);
  transport.rank = 1;
  ASSERT_EQ(slantile_group_create(transport, &group), SLANTILE_OK);
  for (const char* words : {"the cable is cut", "unusable"}) {
    EXPECT_TRUE(fails(slantile_matmul_all_reduce(group, to_c(in_a.view()), to_c(in_b.view()),
                                                 to_c(out.view()), nullptr),
                      SLANTILE_COMMUNICATION_FAILED, words));
  }
  slantile_group_destroy(group);
  EXPECT_EQ(destroyed, 2);
}

}  // namespace
}  // namespace slantile::rig
