#include "slantile/dist.hpp"

#include "capi/arguments.hpp"
#include "capi/status.hpp"

using namespace slantile;
using namespace slantile::capi;

namespace {

class CallbackCommunicator final : public dist::Communicator {
 public:
  explicit CallbackCommunicator(const slantile_transport& transport) : transport_(transport) {
    if (rank() < 0 || rank() >= size()) {
      fail_value("transport.rank is ", rank(), " and transport.size is ", size(),
                 "; expected 0 <= rank < size");
    }
    if (transport.largest_message < 0 || transport.largest_message > ops::kLargestSize) {
      fail_value("transport.largest_message is ", transport.largest_message,
                 "; expected 0 to 2^48");
    }
    if (transport.start == nullptr) fail_value("transport.start is a null pointer");
    if (transport.finish == nullptr) fail_value("transport.finish is a null pointer");
    enumerator("transport", ".progress", transport.progress, SLANTILE_PROGRESS_OWN);
  }

  ~CallbackCommunicator() override {
    if (transport_.destroy != nullptr) transport_.destroy(transport_.context);
  }

  [[nodiscard]] int rank() const override { return transport_.rank; }
  [[nodiscard]] int size() const override { return transport_.size; }

  [[nodiscard]] dist::Progress progress() const override {
    if (transport_.progress == SLANTILE_PROGRESS_CALLER) return dist::Progress::caller;
    return transport_.progress == SLANTILE_PROGRESS_OWN ? dist::Progress::own
                                                        : dist::Progress::polled;
  }

  [[nodiscard]] int64_t largest_message() const override {
    return transport_.largest_message != 0 ? transport_.largest_message
                                           : Communicator::largest_message();
  }

  void start(std::span<const dist::Message> receives,
             std::span<const dist::Message> sends) override {
    std::vector<slantile_message> all;
    for (const auto& messages : {receives, sends}) {
      for (const dist::Message& each : messages) all.push_back({each.peer, each.data, each.bytes});
    }
    check(transport_.start(transport_.context, all.data(), std::ssize(receives),
                           all.data() + receives.size(), std::ssize(sends)));
  }

  bool finish(double seconds) override {
    int done = 0;
    check(transport_.finish(transport_.context, seconds, &done));
    return done != 0;
  }

 private:
  static void check(const char* reason) {
    if (reason != nullptr) throw dist::CommunicationError(reason);
  }

  slantile_transport transport_;
};

struct Operands {
  ConstMatrix a;
  ConstMatrix b;
  Matrix out;
  std::optional<Matrix> gathered;
  dist::ReduceOptions options;
};

/// If they cannot be converted, the other ranks are told, or they would wait for this one.
Operands operands_of(slantile_group* group, const slantile_matrix& a, const slantile_matrix& b,
                     const slantile_matrix& out, const slantile_matrix* gathered,
                     const slantile_dist_options* given) {
  dist::Group& ranks = required("group", group).ranks;
  const slantile_dist_options options = given != nullptr ? *given : slantile_dist_options{};
  Operands all;
  dist::Options& common = all.options.common;
  if (options.timeout != 0) common.timeout = options.timeout;
  if (options.chunks != 0) common.chunks = options.chunks;
  try {
    all.a = matrix_of("a", a);
    all.b = matrix_of("b", b);
    all.out = matrix_of("out", out);
    if (gathered != nullptr) all.gathered = matrix_of("gathered", *gathered);
    common.bias = vector_of("bias", options.bias);
    if (options.wire_dtype != 0) all.options.wire_dtype = dtype_of("the wire", options.wire_dtype);
  } catch (const Error& error) {
    dist::refuse(ranks, error, common.timeout);
  }
  return all;
}

}  // namespace

slantile_status slantile_group_create(slantile_transport transport, slantile_group** group) {
  bool owned = false;
  const slantile_status status = guarded([&] {
    slantile_group*& result = required("group", group);
    auto communicator = std::make_unique<CallbackCommunicator>(transport);
    owned = true;
    result = new slantile_group{dist::Group(std::move(communicator))};
  });
  if (!owned && transport.destroy != nullptr) transport.destroy(transport.context);
  return status;
}

void slantile_group_destroy(slantile_group* group) { delete group; }

slantile_status slantile_all_gather_matmul(slantile_group* group, slantile_matrix a,
                                           slantile_matrix b, slantile_matrix out,
                                           const slantile_matrix* gathered,
                                           const slantile_dist_options* options) {
  return guarded([&] {
    const Operands all = operands_of(group, a, b, out, gathered, options);
    dist::all_gather_matmul(all.a, all.b, dist::GatherOutputs{all.out, all.gathered}, group->ranks,
                            all.options.common);
  });
}

slantile_status slantile_matmul_reduce_scatter(slantile_group* group, slantile_matrix a,
                                               slantile_matrix b, slantile_matrix out,
                                               const slantile_dist_options* options) {
  return guarded([&] {
    const Operands all = operands_of(group, a, b, out, nullptr, options);
    dist::matmul_reduce_scatter(all.a, all.b, all.out, group->ranks, all.options, out.rows);
  });
}

slantile_status slantile_matmul_all_reduce(slantile_group* group, slantile_matrix a,
                                           slantile_matrix b, slantile_matrix out,
                                           const slantile_dist_options* options) {
  return guarded([&] {
    const Operands all = operands_of(group, a, b, out, nullptr, options);
    dist::matmul_all_reduce(all.a, all.b, all.out, group->ranks, all.options);
  });
}
