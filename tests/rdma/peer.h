// What the two RDMA peers share. They are clients that have no code in common with the product. Each connects to a
// worker on this machine and says so on standard error. Then it sends the length-prefixed messages from standard input,
// and writes the replies out likewise.
#pragma once

#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { kMaxRequest = 16 << 20, kMaxReply = 64 << 10, kSmallGrant = 4096, kPatienceSeconds = 300 };

/// What the peer does that a client should not. The tests name them all.
static const char* fault = "";

static inline bool has_fault(const char* name) { return strcmp(fault, name) == 0; }

static inline void require(bool holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "the RDMA peer failed: %s\n", what);
  _exit(1);
}

static inline int parse_number(const char* text) { return (int)strtol(text, NULL, 10); }

static inline struct sockaddr_in parse_address(const char* host, const char* port) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons((uint16_t)parse_number(port))};
  require(inet_pton(AF_INET, host, &address.sin_addr) == 1, "HOST is an IPv4 address");
  return address;
}

static inline uint32_t request_limit(void) { return has_fault("small-grant") ? kSmallGrant : kMaxRequest; }
static inline int copies_in_flight(void) { return has_fault("two-in-flight") ? 2 : 1; }

/// Makes a SEND's piece for `length` bytes of `buffer`. Registers no more than has been needed so far, since pinning
/// 16 MiB takes an emulator seconds.
static inline struct ibv_sge outgoing_piece(struct ibv_pd* pd, void* buffer, uint32_t length) {
  static struct ibv_mr* region;
  if (!region || region->length < length) {
    require(!region || !ibv_dereg_mr(region), "deregister memory");
    region = ibv_reg_mr(pd, buffer, length > kMaxReply ? length : kMaxReply, IBV_ACCESS_LOCAL_WRITE);
    require(region, "register memory");
  }
  return (struct ibv_sge){(uintptr_t)buffer, length, region->lkey};
}

/// False at the end of the input.
static inline bool read_message(uint8_t* into, uint32_t* length) {
  if (fread(length, sizeof *length, 1, stdin) != 1) return false;
  require(*length <= kMaxRequest && fread(into, 1, *length, stdin) == *length, "read a message");
  return true;
}

static inline void write_out(const void* bytes, size_t length) {
  require(fwrite(bytes, 1, length, stdout) == length && !fflush(stdout), "write to standard output");
}

static inline void announce_connected(void) { fputs("connected\n", stderr); }

/// Ends the program if `hangup` turns readable first, or if the work failed.
static inline struct ibv_wc next_completion(struct ibv_cq* cq, int hangup) {
  const time_t deadline = time(NULL) + kPatienceSeconds;
  for (bool hung_up = false;;) {
    struct ibv_wc done;
    if (ibv_poll_cq(cq, 1, &done) == 1) {
      require(done.status == IBV_WC_SUCCESS, ibv_wc_status_str(done.status));
      return done;
    }
    require(!hung_up, "the worker hung up");
    require(time(NULL) < deadline, "a reply in time");
    hung_up = poll(&(struct pollfd){hangup, POLLIN, 0}, 1, 1) > 0;
  }
}
