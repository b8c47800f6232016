/* The tensor-parallel operators over MPI, for C. Header-only, so that the library links to no MPI
 * and works with whichever one the program is built with. */
#ifndef SLANTILE_MPI_GROUP_H
#define SLANTILE_MPI_GROUP_H

#include <mpi.h>
#include <stdlib.h>

#include "slantile/slantile.h"

typedef struct slantile_mpi_round {
  struct slantile_mpi_round* next;
  MPI_Request* requests; /* they follow it in memory */
  int count;
} slantile_mpi_round;

typedef struct {
  MPI_Comm comm;
  slantile_mpi_round* oldest;
  slantile_mpi_round* newest;
  char error[MPI_MAX_ERROR_STRING];
} slantile_mpi_state;

static inline const char* slantile_mpi_reason(slantile_mpi_state* state, int status) {
  int length = 0;
  if (status == MPI_SUCCESS) return NULL;
  MPI_Error_string(status, state->error, &length);
  return state->error;
}

static inline const char* slantile_mpi_start(void* context, const slantile_message* receives,
                                             int64_t receive_count, const slantile_message* sends,
                                             int64_t send_count) {
  slantile_mpi_state* state = (slantile_mpi_state*)context;
  const int64_t count = receive_count + send_count;
  slantile_mpi_round* round =
      (slantile_mpi_round*)calloc(1, sizeof *round + (size_t)count * sizeof(MPI_Request));
  if (round == NULL) return "out of memory";
  round->requests = (MPI_Request*)(round + 1);
  round->count = (int)count;
  *(state->oldest == NULL ? &state->oldest : &state->newest->next) = round;
  state->newest = round;

  int status = MPI_SUCCESS;
  for (int64_t i = 0; i < receive_count && status == MPI_SUCCESS; ++i) {
    status = MPI_Irecv(receives[i].data, (int)receives[i].bytes, MPI_BYTE, receives[i].peer, 0,
                       state->comm, &round->requests[i]);
  }
  for (int64_t i = 0; i < send_count && status == MPI_SUCCESS; ++i) {
    status = MPI_Isend(sends[i].data, (int)sends[i].bytes, MPI_BYTE, sends[i].peer, 0, state->comm,
                       &round->requests[receive_count + i]);
  }
  return slantile_mpi_reason(state, status);
}

static inline void slantile_mpi_retire(slantile_mpi_state* state) {
  slantile_mpi_round* round = state->oldest;
  state->oldest = round->next;
  free(round);
}

static inline const char* slantile_mpi_finish(void* context, double seconds, int* done) {
  slantile_mpi_state* state = (slantile_mpi_state*)context;
  const int status =
      MPI_Testall(state->oldest->count, state->oldest->requests, done, MPI_STATUSES_IGNORE);
  (void)seconds;
  if (status == MPI_SUCCESS && *done != 0) slantile_mpi_retire(state);
  return slantile_mpi_reason(state, status);
}

static inline void slantile_mpi_destroy(void* context) {
  slantile_mpi_state* state = (slantile_mpi_state*)context;
  int finalized = 0;
  MPI_Finalized(&finalized);
  if (finalized == 0 && state->oldest == NULL) MPI_Comm_free(&state->comm);
  while (state->oldest != NULL) slantile_mpi_retire(state);
  free(state);
}

/* Collective; make it once and keep it. It works on a duplicate of `comm`, so its messages never
 * meet the program's. MPI moves bytes only while it is being called, so overlap needs
 * MPI_Init_thread with MPI_THREAD_SERIALIZED or more, which lets a helper thread poll. */
static inline slantile_status slantile_mpi_group_create(MPI_Comm comm, slantile_group** group) {
  int answer = 0;
  MPI_Initialized(&answer);
  if (answer == 0) return slantile_fail(SLANTILE_BAD_VALUE, "MPI has not been initialised");
  if (comm == MPI_COMM_NULL) {
    return slantile_fail(SLANTILE_BAD_VALUE, "the communicator is MPI_COMM_NULL");
  }
  MPI_Comm_test_inter(comm, &answer);
  if (answer != 0) {
    return slantile_fail(SLANTILE_BAD_VALUE, "the communicator joins two groups; expected one");
  }

  slantile_mpi_state* state = (slantile_mpi_state*)calloc(1, sizeof *state);
  if (state == NULL) return slantile_fail(SLANTILE_NO_MEMORY, "out of memory");
  const char* reason = slantile_mpi_reason(state, MPI_Comm_dup(comm, &state->comm));
  if (reason != NULL) {
    slantile_fail(SLANTILE_COMMUNICATION_FAILED, reason);
    free(state);
    return SLANTILE_COMMUNICATION_FAILED;
  }
  MPI_Comm_set_errhandler(state->comm, MPI_ERRORS_RETURN);

  slantile_transport transport = {state,
                                  0,
                                  0,
                                  SLANTILE_PROGRESS_CALLER,
                                  0,
                                  slantile_mpi_start,
                                  slantile_mpi_finish,
                                  slantile_mpi_destroy};
  MPI_Comm_rank(comm, &transport.rank);
  MPI_Comm_size(comm, &transport.size);
  MPI_Query_thread(&answer);
  if (answer >= MPI_THREAD_SERIALIZED) transport.progress = SLANTILE_PROGRESS_POLLED;
  return slantile_group_create(transport, group);
}

#endif
