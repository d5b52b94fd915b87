// Writing and judging a HELLO and its reply.
#pragma once

#include <string>
#include <vector>

#include "dspark/drafter.hpp"
#include "protocol/row_format.hpp"

namespace dspark::protocol {

/// What a worker serves, and its answer to SPEC.
struct Offer {
  Spec spec;
  bool accepts_smaller_window = false;
  std::uint32_t max_engines = 1;
  bool offers_projection = false;
  /// The largest request that it takes. 0 if it does not tell.
  std::uint32_t request_bytes = 0;

  /// For a client that names no number of slots: an equal share of them.
  [[nodiscard]] Spec spec_for_one_engine() const {
    Spec share = spec;
    share.geometry.max_slots = std::max(1U, spec.geometry.max_slots / max_engines);
    return share;
  }
  [[nodiscard]] bool accepts_window(std::uint32_t window) const {
    return window == spec.geometry.window || (accepts_smaller_window && window > 0 && window < spec.geometry.window);
  }
  /// A session that has not asked for more gets no more than the deployed protocol has.
  [[nodiscard]] std::uint32_t max_slots(std::uint32_t extensions) const {
    return std::min(spec.geometry.max_slots, (extensions & kManySlots) != 0 ? kMaxExtendedSlots : kMaxSlots);
  }
};

/// The body of a client's HELLO. Its `spec.max_model_len` is what the session asks for.
std::vector<std::byte> make_hello(const Spec& spec, Mode mode, std::string_view client_name,
                                  std::uint32_t extensions = 0, RowFormat::States states = RowFormat::States::taps);

/// Defaults if the body is too short to be one.
inline Hello read_hello(Bytes body) { return body.size() < sizeof(Hello) ? Hello{} : load<Hello>(body); }

HelloReply make_hello_reply(const Offer& offer, std::string_view worker_name, const Hello& asked = {});

/// Allocates nothing.
FrameStatus judge_hello(Bytes body, const Offer& offer);
/// Every reason that `judge_hello` has to refuse, for the worker's log. Empty if there is none.
std::string explain_refusal(Bytes body, const Offer& offer);

/// Every reason why a client with this spec cannot use the worker. Empty if it can.
std::string describe_mismatch(const Offer& offer, const Spec& client, Mode mode);
/// The same from a HELLO's reply, which tells less.
std::string describe_mismatch(const HelloReply& reply, const Spec& client, Mode mode);

}  // namespace dspark::protocol
