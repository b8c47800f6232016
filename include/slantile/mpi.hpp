// The tensor-parallel operators over MPI. Header-only, so that the library links to no MPI and
// works with whichever one the program is built with.
#pragma once

#include <mpi.h>

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "slantile/dist.hpp"

namespace slantile::dist {

class MpiCommunicator final : public Communicator {
 public:
  /// Collective. It works on a duplicate of `comm`, so its messages never meet the program's.
  explicit MpiCommunicator(MPI_Comm comm) {
    int initialized = 0;
    MPI_Initialized(&initialized);
    if (initialized == 0) refuse_comm("MPI has not been initialised");
    if (comm == MPI_COMM_NULL) refuse_comm("the communicator is MPI_COMM_NULL");
    int is_inter = 0;
    check(MPI_Comm_test_inter(comm, &is_inter));
    if (is_inter != 0) refuse_comm("the communicator joins two groups; expected one");
    check(MPI_Query_thread(&thread_level_));
    check(MPI_Comm_rank(comm, &rank_));
    check(MPI_Comm_size(comm, &size_));
    check(MPI_Comm_dup(comm, &comm_));
    MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
  }

  ~MpiCommunicator() override {
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized == 0 && rounds_.empty()) MPI_Comm_free(&comm_);
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  [[nodiscard]] Progress progress() const override {
    return thread_level_ >= MPI_THREAD_SERIALIZED ? Progress::polled : Progress::caller;
  }

  void start(std::span<const Message> receives, std::span<const Message> sends) override {
    std::vector<MPI_Request>& requests = rounds_.emplace_back();
    requests.reserve(receives.size() + sends.size());
    for (const Message& message : receives) {
      check(MPI_Irecv(message.data, static_cast<int>(message.bytes), MPI_BYTE, message.peer, 0,
                      comm_, &requests.emplace_back()));
    }
    for (const Message& message : sends) {
      check(MPI_Isend(message.data, static_cast<int>(message.bytes), MPI_BYTE, message.peer, 0,
                      comm_, &requests.emplace_back()));
    }
  }

  bool finish(double /*seconds*/) override {
    std::vector<MPI_Request>& requests = rounds_.front();
    int done = 0;
    check(MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done,
                      MPI_STATUSES_IGNORE));
    if (done != 0) rounds_.pop_front();
    return done != 0;
  }

 private:
  [[noreturn]] static void refuse_comm(const char* reason) {
    throw Error(Error::Kind::value, reason);
  }

  static void check(int status) {
    if (status == MPI_SUCCESS) return;
    std::string text(MPI_MAX_ERROR_STRING, '\0');
    int length = 0;
    MPI_Error_string(status, text.data(), &length);
    throw CommunicationError(text.substr(0, static_cast<size_t>(length)));
  }

  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  int thread_level_ = MPI_THREAD_SINGLE;
  std::deque<std::vector<MPI_Request>> rounds_;
};

/// Collective; make it once and keep it. MPI moves bytes only while it is being called, so overlap
/// needs MPI_Init_thread with MPI_THREAD_SERIALIZED or more, which lets a helper thread poll.
inline Group mpi_group(MPI_Comm comm) { return Group(std::make_unique<MpiCommunicator>(comm)); }

}  // namespace slantile::dist
