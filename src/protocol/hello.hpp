// Writing and judging a HELLO and its reply.
#pragma once

#include <string>
#include <vector>

#include "dspark/drafter.hpp"
#include "protocol/wire.hpp"

namespace dspark::protocol {

/// The body of a client's HELLO. Its `spec.max_model_len` is what the session asks for.
std::vector<std::byte> make_hello(const Spec& spec, Mode mode, std::string_view client_name);

HelloReply make_hello_reply(const Spec& spec, std::string_view worker_name);

/// The reply cannot name the field that was refused, so the verdict keeps it for the log.
struct HelloVerdict {
  FrameStatus status = FrameStatus::ok;
  std::string_view field;
  std::int64_t asked = 0;
  std::int64_t offered = 0;
};

HelloVerdict judge_hello(Bytes body, const Spec& worker);

/// Why a client with this spec cannot use the worker that sent `reply`; empty if it can.
std::string describe_mismatch(const HelloReply& reply, const Spec& client, Mode mode);

}  // namespace dspark::protocol
