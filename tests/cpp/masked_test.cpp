#include <array>
#include <cstring>
#include <numeric>
#include <vector>

#include "rig/rig.hpp"

namespace slantile::rig {
namespace {

constexpr std::array kIntegerTypes{DType::i8,  DType::u8,  DType::i16, DType::u16,
                                   DType::i32, DType::u32, DType::i64, DType::u64};
constexpr std::array kMaskTypes{DType::boolean, DType::u8,  DType::i16, DType::i32, DType::i64,
                                DType::bf16,    DType::f16, DType::f32, DType::f64};

// Small whole numbers as an array of any type, which ends at a guard page.
class Numbers {
 public:
  explicit Numbers(const std::vector<int64_t>& numbers, DType dtype = DType::i64)
      : dtype_(dtype),
        size_(std::ssize(numbers)),
        memory_(size_ * size_of(dtype), Flush::back, kPoison) {
    for (int64_t i = 0; i < size_; ++i) {
      std::byte* to = memory_.data() + i * size_of(dtype);
      const auto real = static_cast<double>(numbers[i]);
      if (dtype == DType::bf16 || dtype == DType::f16 || dtype == DType::f32) {
        store(dtype, static_cast<float>(real), to);
      } else if (dtype == DType::f64) {
        std::memcpy(to, &real, sizeof real);
      } else {
        std::memcpy(to, &numbers[i], size_of(dtype));  // little-endian
      }
    }
    memory_.make_read_only();
  }

  [[nodiscard]] ConstVector vector() const {
    return ConstVector::contiguous(memory_.data(), dtype_, size_);
  }
  [[nodiscard]] ConstMatrix matrix(int64_t rows, int64_t cols) const {
    return ConstMatrix::row_major(memory_.data(), dtype_, rows, cols);
  }

 private:
  DType dtype_;
  int64_t size_;
  GuardedMemory memory_;
};

// One entry of a masked batch. The parts of `a` and `b` that are not valid hold NaN.
struct Entry {
  Values a, b, out, expected;
};

Entry make_entry(Random& random, const MatmulCase& p, const int64_t* row_is_valid, int64_t k,
                 int64_t n, const Values& b, bool zero_invalid) {
  Entry entry{Values(p.m, p.k, kNaN), Values(p.k, p.n, kNaN),
              random_values(random, p.out_type, p.m, p.n)};
  entry.expected = zero_invalid ? Values(p.m, p.n) : entry.out;
  const Values valid_b = b.block(0, 0, k, n);
  entry.b.paste(0, 0, valid_b);
  const Values a = random_values(random, p.a_type, p.m, k);
  const Values product =
      reference_matmul(a, valid_b, {p.out_type, p.alpha, p.beta, {}, entry.out, p.a_type});
  for (int64_t i = 0; i < p.m; ++i) {
    if (row_is_valid[i] == 0) continue;
    entry.a.paste(i, 0, a.block(i, 0, 1, k));
    entry.expected.paste(i, 0, product.block(i, 0, 1, n));
    if (p.beta == 0) entry.out.paste(i, 0, Values(1, n, kNaN));
  }
  return entry;
}

Values stack(const std::vector<Entry>& entries, Values Entry::*part) {
  const Values& first = entries.front().*part;
  Values tall(first.rows * std::ssize(entries), first.cols);
  for (int64_t i = 0; i < std::ssize(entries); ++i) tall.paste(i * first.rows, 0, entries[i].*part);
  return tall;
}

enum class Padding : uint8_t { right, left, holes, any };

std::vector<int64_t> random_mask(Random& random, const std::vector<int64_t>& lengths, int64_t m,
                                 Padding padding) {
  std::vector<int64_t> mask;
  for (const int64_t length : lengths) {
    const int64_t pattern =
        padding == Padding::any ? random.between(0, 2) : static_cast<int64_t>(padding);
    for (int64_t i = 0; i < m; ++i) {
      const std::array valid{i < length, i >= m - length, random.between(0, m - 1) < length};
      mask.push_back(valid.at(pattern) ? 1 : 0);
    }
  }
  return mask;
}

std::vector<int64_t> random_lengths(Random& random, int64_t count, int64_t most) {
  std::vector<int64_t> lengths(count, most);
  if (random.one_in(2)) return lengths;
  for (int64_t& length : lengths)
    length = random.pick({int64_t{0}, most, random.between(0, most), random.between(0, most)});
  return lengths;
}

TEST(MaskedBmm, RandomStridedBatches) {
  for_seeds(1000, [](Random& random) {
    const MatmulCase p = random_matmul_case(random, 40, random.pick({40, 40, 40, 300}), 50);
    const int64_t count = random.between(1, 5);
    const bool by_mask = random.one_in(2);
    const bool one_b = random.one_in(4);
    const std::vector<int64_t> lengths = random_lengths(random, count, p.m);
    const std::vector<int64_t> k_lengths = random_lengths(random, count, p.k);
    const std::vector<int64_t> n_lengths = random_lengths(random, count, p.n);
    const std::vector<int64_t> mask =
        random_mask(random, lengths, p.m, by_mask ? Padding::any : Padding::right);

    const Numbers mask_memory(mask, random.pick(kMaskTypes));
    const Numbers m_memory(lengths, random.pick(kIntegerTypes));
    const Numbers k_memory(k_lengths, DType::i32);
    const Numbers n_memory(n_lengths, random.pick(kIntegerTypes));
    MaskedOptions options{
        .alpha = p.alpha, .beta = p.beta, .zero_invalid = random.one_in(2), .plan = p.plan};
    if (by_mask) options.mask = mask_memory.matrix(count, p.m);
    if (!by_mask && lengths != std::vector(count, p.m)) options.lengths = m_memory.vector();
    if (k_lengths != std::vector(count, p.k)) options.k_lengths = k_memory.vector();
    if (n_lengths != std::vector(count, p.n)) options.n_lengths = n_memory.vector();

    const Input shared(random_values(random, p.b_type, p.k, p.n), p.b_type, p.b_storage, p.flush);
    std::vector<Entry> entries;
    for (int64_t i = 0; i < count; ++i) {
      const Values b = one_b ? shared.values() : random_values(random, p.b_type, p.k, p.n);
      entries.push_back(make_entry(random, p, mask.data() + i * p.m, k_lengths[i], n_lengths[i], b,
                                   options.zero_invalid));
    }
    const auto plain = [&] {
      return random.one_in(2) ? Storage::row : random.pick(kOutputStorages);
    };
    const Input a(stack(entries, &Entry::a), p.a_type, plain(), p.flush);
    const Input b(stack(entries, &Entry::b), p.b_type, plain(), p.flush);
    set_num_threads(p.threads);
    for_each_isa([&] {
      const Output out(stack(entries, &Entry::out), p.out_type, p.out_storage, p.flush);
      masked_bmm(stacked(a.view(), count), one_b ? ConstBatch(shared) : stacked(b.view(), count),
                 stacked(out.view(), count), options);
      EXPECT_TRUE(out.holds(stack(entries, &Entry::expected)));
    });
  });
}

TEST(MaskedBmm, ListsWhoseEntriesDifferInShapeAndLayout) {
  for_seeds(300, [](Random& random) {
    MatmulCase p = random_matmul_case(random, 30, 40, 50);
    const int64_t count = random.between(1, 4);
    const bool by_mask = random.one_in(2);
    const auto storage = [&] {
      return random.pick(
          {Storage::row, Storage::col, Storage::odd, Storage::nz, Storage::nz_transposed});
    };
    std::vector<Entry> entries;
    std::vector<Input> a, b;
    std::vector<int64_t> lengths, mask;
    for (int64_t i = 0; i < count; ++i) {
      if (!by_mask) p.m = random_size(random, 30);
      p.k = random_size(random, 40);
      p.n = random_size(random, 50);
      lengths.push_back(random.between(0, p.m));
      const std::vector<int64_t> rows =
          random_mask(random, {lengths.back()}, p.m, by_mask ? Padding::any : Padding::right);
      mask.insert(mask.end(), rows.begin(), rows.end());
      entries.push_back(make_entry(random, p, rows.data(), p.k, p.n,
                                   random_values(random, p.b_type, p.k, p.n), false));
      a.emplace_back(entries.back().a, p.a_type, storage(), p.flush);
      b.emplace_back(entries.back().b, p.b_type, storage(), p.flush);
    }
    const Numbers valid(by_mask ? mask : lengths);
    MaskedOptions options{.alpha = p.alpha, .beta = p.beta, .plan = p.plan};
    if (by_mask) options.mask = valid.matrix(count, p.m);
    if (!by_mask) options.lengths = valid.vector();
    for_each_isa([&] {
      std::vector<Output> out;
      for (const Entry& entry : entries)
        out.emplace_back(entry.out, p.out_type, random.pick(kOutputStorages), p.flush);
      masked_bmm(ConstBatch::list(std::vector<ConstMatrix>(a.begin(), a.end())),
                 ConstBatch::list(std::vector<ConstMatrix>(b.begin(), b.end())),
                 Batch::list(std::vector<Matrix>(out.begin(), out.end())), options);
      for (int64_t i = 0; i < count; ++i) EXPECT_TRUE(out[i].holds(entries[i].expected)) << i;
    });
  });
}

TEST(MaskedBmm, PointerArrays) {
  const MatmulData data = random_data({.m = 7, .k = 9, .n = 20});
  const std::array a{Input(data.a, DType::bf16), Input(Values(7, 9, 1), DType::bf16)};
  const Input b(data.b, DType::bf16, Storage::col);
  const std::array out{Output(7, 20), Output(7, 20)};
  const std::array<const void*, 2> a_addresses{a[0].view().data, a[1].view().data};
  const std::array<const void*, 2> b_addresses{b.view().data, b.view().data};
  const std::array<void*, 2> out_addresses{out[0].view().data, out[1].view().data};
  masked_bmm(ConstBatch::pointers(a_addresses, ConstMatrix::row_major(nullptr, DType::bf16, 7, 9)),
             ConstBatch::pointers(b_addresses, ConstMatrix::col_major(nullptr, DType::bf16, 9, 20)),
             Batch::pointers(out_addresses, Matrix::row_major(nullptr, DType::f32, 7, 20)));
  for (int i = 0; i < 2; ++i)
    EXPECT_TRUE(out.at(i).holds(reference_matmul(a.at(i).values(), data.b)));
}

// NaN shows that a masked row is not used. Unmapped pages show that it is not even touched.
TEST(MaskedBmm, MaskedRowsAreNeverTouched) {
  for_seeds(30, [](Random& random) {
    constexpr int64_t kRows = 30;
    constexpr int64_t kSide = 20;
    const int64_t page = SparseMemory::page_size();
    const std::vector<int64_t> mask =
        random_mask(random, {random.between(0, kRows)}, kRows, Padding::any);
    SparseMemory memory(kRows * page);
    const Matrix a = Matrix::row_major(memory.data(), DType::f32, kRows, kSide, page / 4);
    const Matrix out = a.block(0, kSide, kRows, kSide);
    for (int64_t i = 0; i < kRows; ++i) {
      if (mask[i] != 0) store(DType::f32, 1, memory.open(i * page, page));
    }
    const Input b(Values(kSide, kSide, 1), DType::f32);
    const Numbers mask_memory(mask);
    float calls = 0;
    for_each_isa([&] {
      masked_bmm(stacked<const std::byte>(a, 1), b, stacked(out, 1),
                 {.mask = mask_memory.matrix(1, kRows), .beta = 1});
      ++calls;
      for (int64_t i = 0; i < kRows; ++i) {
        EXPECT_TRUE(mask[i] == 0 || load(DType::f32, out.at(i, kSide - 1)) == calls) << i;
      }
    });
  });
}

TEST(MaskedBmm, MoreRunsOfRowsThanTheScheduleHoldsAtOnce) {
  SKIP_IF_SCALED_DOWN();
  Random random(6);
  const MatmulCase p{.m = 150000, .k = 2, .n = 3, .beta = 1};
  const std::vector<int64_t> mask = random_mask(random, {p.m / 2}, p.m, Padding::holes);
  const Entry entry = make_entry(random, p, mask.data(), p.k, p.n,
                                 random_values(random, p.b_type, p.k, p.n), false);
  const Input a(entry.a, p.a_type);
  const Output out(entry.out, p.out_type);
  masked_bmm(stacked(a.view(), 1000), Input(entry.b, p.b_type), stacked(out.view(), 1000),
             {.mask = Numbers(mask).matrix(1000, 150), .beta = p.beta});
  EXPECT_TRUE(out.holds(entry.expected));
}

TEST(MaskedBmm, RefusesBadMasksAndLengthsBeforeWriting) {
  const Input a(Values(6, 4, 1), DType::f32);
  const Input b(Values(4, 5, 1), DType::f32);
  const Output out(6, 5);
  const auto refused = [&](std::initializer_list<std::string_view> words,
                           const MaskedOptions& options, Error::Kind kind = Error::Kind::value) {
    return refuses(kind, words,
                   [&] { masked_bmm(stacked(a.view(), 2), b, stacked(out.view(), 2), options); });
  };
  for (const DType dtype : {DType::i8, DType::i64, DType::bf16, DType::f64}) {
    EXPECT_TRUE(
        refused({"mask", "additive"}, {.mask = Numbers({1, 1, 1, 1, 0, -1}, dtype).matrix(2, 3)}));
  }
  for (const float bad : {kNaN, -kInf}) {
    EXPECT_TRUE(
        refused({"mask", "additive"}, {.mask = Input(Values(2, 3, bad), DType::f16).view()}));
  }
  const Numbers ones({1, 1, 1, 1, 1, 1});
  EXPECT_TRUE(refused({"mask"}, {.mask = ones.matrix(3, 2)}));
  EXPECT_TRUE(refused({"mask", "lengths"},
                      {.mask = ones.matrix(2, 3), .lengths = ones.vector().slice(0, 2)}));
  EXPECT_TRUE(refused({"lengths", "6"}, {.lengths = ones.vector()}));
  EXPECT_TRUE(
      refused({"lengths", "4"}, {.lengths = Numbers({3, 4}).vector(), .zero_invalid = true}));
  EXPECT_TRUE(refused({"lengths", "-1"}, {.lengths = Numbers({3, -1}).vector()}));
  EXPECT_TRUE(refused({"lengths"}, {.lengths = Numbers({3, -1}, DType::u64).vector()}));
  EXPECT_TRUE(refused({"lengths"}, {.lengths = Numbers({3, (int64_t{1} << 32) + 1}).vector()}));
  EXPECT_TRUE(refused({"n_lengths", "6"}, {.n_lengths = Numbers({5, 6}).vector()}));
  EXPECT_TRUE(refused({"k_lengths", "5"}, {.k_lengths = Numbers({4, 5}).vector()}));
  EXPECT_TRUE(refused({"lengths", "float32"}, {.lengths = Numbers({1, 1}, DType::f32).vector()},
                      Error::Kind::type));
  EXPECT_TRUE(refuses(Error::Kind::value, {"out"}, [&] {
    masked_bmm(stacked(a.view(), 2), b, stacked(out.view().block(0, 0, 3, 5), 1));
  }));
  EXPECT_TRUE(out.holds(Values(6, 5, kNaN)));
}

void check_groups(Random& random, const MatmulCase& p, const std::vector<int64_t>& sizes) {
  const int64_t groups = std::ssize(sizes);
  const int64_t total = std::accumulate(sizes.begin(), sizes.end(), int64_t{0});
  const int64_t rows = total + random.pick({0, 1, 9});
  const bool zero_invalid = random.one_in(2);
  Values a(rows, p.k, kNaN);
  Values b(groups * p.k, p.n, kNaN);
  Values expected(rows, p.n, zero_invalid ? 0 : 7);
  for (int64_t group = 0, row = 0; group < groups; row += sizes[group++]) {
    if (sizes[group] == 0) continue;
    const Values tokens = random_values(random, p.a_type, sizes[group], p.k);
    const Values weights = random_values(random, p.b_type, p.k, p.n);
    a.paste(row, 0, tokens);
    b.paste(group * p.k, 0, weights);
    expected.paste(row, 0,
                   reference_matmul(tokens, weights, {.out_type = p.out_type, .a_type = p.a_type}));
  }
  const Input a_memory(a, p.a_type, p.a_storage, p.flush);
  const Input b_memory(b, p.b_type, random.pick(kOutputStorages), p.flush);
  const Numbers size_memory(sizes, random.pick({DType::i32, DType::i64, DType::u16}));
  set_num_threads(p.threads);
  for_each_isa([&] {
    const Output out(Values(rows, p.n, 7), p.out_type, p.out_storage, p.flush);
    grouped_matmul(a_memory, stacked(b_memory.view(), groups), size_memory.vector(), out,
                   {zero_invalid, p.plan});
    EXPECT_TRUE(out.holds(expected));
  });
}

TEST(GroupedMatmul, RandomGroups) {
  for_seeds(500, [](Random& random) {
    MatmulCase p = random_matmul_case(random, 0, random.pick({40, 40, 40, 300}), 50);
    if (p.a_storage == Storage::same_rows || p.a_storage == Storage::same_cols)
      p.a_storage = Storage::row;
    std::vector<int64_t> sizes(random.between(1, 7));
    for (int64_t& size : sizes) size = random.one_in(3) ? 0 : random_size(random, 30);
    check_groups(random, p, sizes);
  });
}

TEST(GroupedMatmul, EmptyGroups) {
  Random random(5);
  check_groups(random, {.k = 3, .n = 5}, {162, 0, 2577, 446, 0, 83});
  check_groups(random, {.k = 3, .n = 5}, {0, 0, 0, 0});
}

TEST(GroupedMatmul, RefusesBadSizesBeforeWriting) {
  const Input a(Values(6, 4, 1), DType::f32);
  const Input b(Values(8, 5, 1), DType::f32);
  const Output out(6, 5);
  const auto refused = [&](std::initializer_list<std::string_view> words, const Numbers& sizes,
                           Error::Kind kind = Error::Kind::value) {
    return refuses(kind, words, [&] {
      grouped_matmul(a, stacked(b.view(), 2), sizes.vector(), out, {.zero_invalid = true});
    });
  };
  EXPECT_TRUE(refused({"group_sizes", "6"}, Numbers({3, 4})));
  EXPECT_TRUE(refused({"group_sizes", "-1"}, Numbers({3, -1})));
  EXPECT_TRUE(refused({"group_sizes"}, Numbers({INT64_MAX, INT64_MAX})));
  EXPECT_TRUE(refused({"group_sizes", "3"}, Numbers({1, 1, 1})));
  EXPECT_TRUE(refused({"group_sizes", "float32"}, Numbers({1, 1}, DType::f32), Error::Kind::type));
  EXPECT_TRUE(out.holds(Values(6, 5, kNaN)));
}

}  // namespace
}  // namespace slantile::rig
