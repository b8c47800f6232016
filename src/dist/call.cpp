#include "dist/call.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "base/fail.hpp"
#include "dist/abandon.hpp"
#include "dist/cpu_device.hpp"
#include "ops/checks/views.hpp"

namespace slantile::dist {
namespace {

/// One rank's reason for failing, as it travels.
struct Complaint {
  int32_t kind = -1;  ///< an Error::Kind, or -1 for no complaint
  std::array<char, 508> text{};
};

bool is_valid_timeout(double seconds) { return seconds > 0; }

}  // namespace

struct Group::State {
  /// What the transport reads and writes on the host.
  struct Mail {
    std::vector<Terms> terms;
    std::vector<Complaint> complaints;
  };

  ~State() {
    if (!in_step) abandon(mail);
  }

  std::unique_ptr<Communicator> communicator;
  std::mutex mutex;
  CpuDevice cpu;
  std::unique_ptr<Mail> mail = std::make_unique<Mail>();
  bool in_step = true;
};

Group::Group(std::unique_ptr<Communicator> communicator) : state_(std::make_unique<State>()) {
  if (communicator == nullptr) fail_value("the communicator is a null pointer");
  state_->communicator = std::move(communicator);
}

Group::Group(Group&&) noexcept = default;
Group& Group::operator=(Group&&) noexcept = default;
Group::~Group() = default;

int Group::rank() const { return state_->communicator->rank(); }
int Group::size() const { return state_->communicator->size(); }

std::string_view name_of(Activity activity) {
  constexpr std::array kNames{"multiply", "add", "copy", "wait", "transfer"};
  return kNames.at(static_cast<size_t>(activity));
}

void refuse(Group& group, const Error& reason, double timeout) {
  const Options options{.timeout = timeout};
  Call(group, options).agree([&]() -> Terms { throw Error(reason); });
  throw Error(reason);  // not reached: `agree` has thrown
}

Call::Call(Group& group, const Options& options)
    : state_(*group.state_),
      turn_(state_.mutex),
      options_(options),
      rank_(group.rank()),
      ranks_(group.size()),
      device_(options.device != nullptr ? *options.device : state_.cpu),
      timeline_(options.trace),
      rounds_(*state_.communicator, timeline_,
              is_valid_timeout(options.timeout) ? options.timeout : kDefaultTimeout) {
  if (!std::exchange(state_.in_step, false)) {
    throw CommunicationError("the group is unusable, since an earlier call on it broke off");
  }
}

Call::~Call() {
  if (!state_.in_step) device_.abandon_workspace();
}

/// Gives every rank every rank's record, in log2(ranks) rounds: each doubles what a rank has.
template <class Record>
void Call::share(std::vector<Record>& records, const Record& own) {
  records.assign(static_cast<size_t>(ranks_), own);
  auto* bytes = reinterpret_cast<std::byte*>(records.data());
  constexpr int64_t kSize = sizeof(Record);
  for (int known = 1; known < ranks_; known *= 2) {
    const int64_t size = std::min(known, ranks_ - known) * kSize;
    rounds_.receive((rank_ + known) % ranks_, bytes + known * kSize, size);
    rounds_.send((rank_ - known + ranks_) % ranks_, bytes, size);
    rounds_.wait(rounds_.start());
  }
  std::rotate(records.begin(), records.end() - rank_, records.end());
}

void Call::fail_together(const std::optional<Error>& own) {
  Complaint complaint;
  if (own) {
    complaint.kind = static_cast<int32_t>(own->kind());
    std::string_view(own->what()).copy(complaint.text.data(), complaint.text.size() - 1);
  }
  std::vector<Complaint>& all = state_.mail->complaints;
  share(all, complaint);
  state_.in_step = true;
  const auto first = std::find_if(all.begin(), all.end(), [](auto& c) { return c.kind >= 0; });
  const auto culprit = static_cast<size_t>(own ? rank_ : first - all.begin());
  throw Error(static_cast<Error::Kind>(all[culprit].kind),
              concat("on rank ", culprit, ", ", all[culprit].text.data()));
}

void Call::settle(FunctionRef<Terms()> describe) {
  Terms own;
  std::optional<Error> error;
  try {
    own = reporting_bad_alloc(describe);
  } catch (const Error& thrown) {
    // Not before the call: on AArch64, g++ 12 drops that store although the call can throw.
    own = {.failed = true};
    error = thrown;
  }
  std::vector<Terms>& all = state_.mail->terms;
  share(all, own);
  if (std::any_of(all.begin(), all.end(), [](auto& t) { return t.failed; })) fail_together(error);
}

std::span<const Terms> Call::agree(FunctionRef<Terms()> describe) {
  settle(describe);
  state_.in_step = true;
  check_agreement(state_.mail->terms);
  state_.in_step = false;
  return state_.mail->terms;
}

Terms Call::describe(Collective collective, const ConstMatrix& a, const ConstMatrix& b) const {
  device_.check();
  ops::check_input("a", a);
  ops::check_input("b", b);
  ops::check_type_pair(a.dtype, b.dtype);
  ops::check_product_shapes(a, b, {.rows = a.rows, .cols = b.cols});
  if (options_.bias) ops::check_bias(*options_.bias, b.cols);
  if (options_.chunks.value_or(1) < 1) {
    fail_value("chunks is ", *options_.chunks, "; expected 1 or more");
  }
  if (!is_valid_timeout(options_.timeout)) {
    fail_value("timeout is ", options_.timeout, "; expected a positive number of seconds");
  }
  return {.m = a.rows,
          .k = a.cols,
          .n = b.cols,
          .chunks = options_.chunks.value_or(0),
          .capacity = device_.capacity(),
          .collective = collective,
          .dtype = a.dtype,
          .has_bias = options_.bias.has_value(),
          .on_cpu = options_.device == nullptr};
}

int64_t Call::chunks(int64_t rows) const {
  // More would only fill the transport's queues.
  constexpr int64_t kMostChunks = 1024;
  int64_t k = 0;
  int64_t n = 0;
  for (const Terms& terms : state_.mail->terms) {
    k = std::max(k, terms.k);
    n = std::max(n, terms.n);
  }
  const int64_t wanted = options_.chunks ? *options_.chunks : device_.chunks_for(rows, k, n);
  return std::max<int64_t>(std::min({wanted, rows, kMostChunks}), 1);
}

std::byte* Call::workspace(int64_t rows, int64_t cols, int64_t element_bytes) {
  int64_t bytes = 0;
  if (__builtin_mul_overflow(rows, cols * element_bytes, &bytes)) {
    bytes = std::numeric_limits<int64_t>::max();
  }
  const std::vector<Terms>& all = state_.mail->terms;
  if (std::any_of(all.begin(), all.end(), [&](auto& terms) { return terms.capacity < bytes; })) {
    settle([&, own = all[static_cast<size_t>(rank_)]] {
      device_.workspace(bytes);
      return own;
    });
  }
  return device_.workspace(bytes);
}

void Call::prepare(const ConstMatrix& b, int64_t products) {
  b_ = b;
  if (products == 1) return;
  rounds_.keep_moving();
  timeline_.run(Activity::copy, [&] { b_ = device_.pack(b, products); });
}

void Call::multiply(const ConstMatrix& a, Range rows, const std::optional<ConstVector>& bias,
                    const Matrix& out) {
  if (out.empty()) return;
  // A view can only enter a block of rows at its start, or stay within it.
  const int64_t head = a.blocked == Blocked::rows
                           ? smaller(round_up(rows.begin, kBlockWidth), rows.end) - rows.begin
                           : 0;
  timeline_.run(Activity::multiply, [&] {
    for (const Range part : {Range{0, head}, Range{head, rows.size()}}) {
      if (part.empty()) continue;
      device_.multiply(a.block(rows.begin + part.begin, 0, part.size(), a.cols), b_, bias,
                       rows_of(out, part));
    }
  });
}

void Call::copy(const ConstMatrix& from, const Matrix& to) {
  if (!to.empty()) timeline_.run(Activity::copy, [&] { device_.copy(from, to); });
}

void Call::add(std::span<const ConstMatrix> parts, const Matrix& out) {
  if (!out.empty()) timeline_.run(Activity::add, [&] { device_.add(parts, options_.bias, out); });
}

void Call::finish() {
  wait(start());
  state_.in_step = true;
}

}  // namespace slantile::dist
