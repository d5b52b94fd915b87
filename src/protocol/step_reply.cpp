#include "protocol/step_reply.hpp"

#include <zlib.h>

#include "protocol/window.hpp"

namespace dspark::protocol {
namespace {

std::uint32_t checksum(Bytes bytes) {
  return static_cast<std::uint32_t>(::crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

/// Visits the parts between the head and the checksum in wire order, so that writing and reading cannot disagree.
template <typename Visit>
void for_each_part(StepReply& reply, TrailerHead& trailer, Visit visit) {
  const std::size_t count = reply.head.entry_count;
  const Results all = reply.drafts.view(0, count, reply.sampled());
  visit(std::as_writable_bytes(std::span(reply.entries).first(count)));
  visit(std::as_writable_bytes(all.ids));
  visit(std::as_writable_bytes(all.confidences));
  if (reply.has_margins()) visit(std::as_writable_bytes(all.margins));
  if (!reply.sampled()) return;
  visit(std::as_writable_bytes(std::span(&trailer, 1)));
  visit(std::as_writable_bytes(std::span(reply.masks).first(count)));
  visit(std::as_writable_bytes(all.support));
  visit(std::as_writable_bytes(all.q));
}

TrailerHead trailer_for(const StepReplyHead& head) {
  return {.entry_count = head.entry_count, .num_spec = head.num_spec};
}

std::string_view find_entry_fault(const StepRequest& request, const Geometry& geometry, StepReply& reply,
                                  std::size_t i) {
  const StepEntry& asked = request.entries[i];
  const EntryReply& answer = reply.entries[i];
  const bool is_deferred = answer.status == EntryStatus::deferred && request.head.deadline_ms > 0;
  if (answer.status > EntryStatus::internal && !is_deferred) return "an entry has an unknown status";
  if (is_deferred && answer.window_rows > asked.row_count) return "an entry has taken rows that it was not sent";
  if (answer.generation != asked.generation) return "an entry has another generation";
  if (answer.window_rows > geometry.window) return "an entry reports more rows than a window";

  Wanted wanted{.margins = reply.has_margins()};
  if (is_usable(answer.status)) {
    wanted.positions = asked.drafts_wanted(geometry.num_spec);
    const bool partial = wanted.positions > 0 && is_partial(answer.window_rows, asked.anchor_pos, geometry.window);
    if (partial != (answer.status == EntryStatus::partial_window)) return "an entry's status contradicts its rows";
  }
  if (reply.sampled()) {
    wanted.sample = wanted.positions > 0 && request.records[i].mask == 1;
    if (reply.masks[i] != (wanted.sample ? 1 : 0)) return "an entry has the wrong mask";
  }
  if (!unwanted_is_clear(reply.drafts_of(i), wanted, geometry.vocab_size)) return "an undrafted position is not zero";
  return find_fault(reply.drafts_of(i), wanted, geometry.vocab_size);
}

}  // namespace

std::size_t write_step_reply(StepReply& reply, MutableBytes body) {
  store(body, 0, reply.head);
  std::size_t at = sizeof(StepReplyHead);
  TrailerHead trailer = trailer_for(reply.head);
  for_each_part(reply, trailer, [&](Bytes part) {
    copy_bytes(part, body.subspan(at));
    at += part.size();
  });
  if (!reply.sampled()) return at;
  store(body, at, checksum(body.first(at)));
  return at + sizeof(std::uint32_t);
}

std::string_view parse_step_reply(Bytes body, const StepRequest& request, const Geometry& geometry, StepReply& reply) {
  if (body.size() < sizeof(StepReplyHead)) return "it is shorter than its head";
  const StepReplyHead& head = reply.head = load<StepReplyHead>(body);
  if (head.step_id != request.head.step_id) return "it answers another step";
  if (head.entry_count != request.size() || head.num_spec != geometry.num_spec) return "it has another shape";
  if (reply.sampled() != request.sampled() || (head.flags & ~(request.head.flags & (kMargins | kSampled))) != 0)
    return "it has the wrong flags";
  if (body.size() != step_reply_bytes(head.entry_count, head.num_spec, head.flags)) return "it has the wrong length";

  std::size_t at = sizeof(StepReplyHead);
  TrailerHead trailer = trailer_for(head);
  for_each_part(reply, trailer, [&](MutableBytes part) {
    copy_bytes(body.subspan(at, part.size()), part);
    at += part.size();
  });
  if (trailer != trailer_for(head)) return "its trailer is damaged";
  if (reply.sampled() && load<std::uint32_t>(body, at) != checksum(body.first(at))) return "its checksum is wrong";

  for (std::size_t i = 0; i < request.size(); ++i) {
    if (const auto fault = find_entry_fault(request, geometry, reply, i); !fault.empty()) return fault;
  }
  return {};
}

}  // namespace dspark::protocol
