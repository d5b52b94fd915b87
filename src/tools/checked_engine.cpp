#include "tools/checked_engine.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <thread>
#include <utility>

#include "drafter/hash_rule.hpp"
#include "protocol/window.hpp"
#include "tools/rows.hpp"

namespace dspark::tools {
namespace {

constexpr std::size_t kActionsKept = 40;
constexpr auto kRetryPause = std::chrono::milliseconds{10};

std::string describe(const std::vector<Ask>& asks) {
  std::string text = "step:";
  for (const Ask& ask : asks) {
    text += ask.anchor_token ? fmt::format(" slot {} drafts after token {};", ask.slot, *ask.anchor_token)
                             : fmt::format(" slot {} stores;", ask.slot);
  }
  text.pop_back();
  return text;
}

}  // namespace

CheckedEngine::CheckedEngine(const Remote& remote, bool expect_hash)
    : remote_(remote),
      expect_hash_(expect_hash),
      client_(remote.client_options("dsparkd-hammer")),
      windows_(remote.spec.geometry.max_slots, {{}, std::vector<std::uint64_t>(remote.spec.geometry.window)}),
      scratch_row_(RowFormat::of(remote.spec.geometry).row_bytes()) {}

void CheckedEngine::note(std::string action) {
  if (actions_.size() == kActionsKept) actions_.pop_front();
  actions_.push_back(std::move(action));
}

std::uint64_t& CheckedEngine::row_seed(std::uint32_t slot, std::int64_t position) {
  return windows_[slot].row_seeds[static_cast<std::size_t>(position % remote_.spec.geometry.window)];
}

void CheckedEngine::admit(std::uint32_t slot) {
  note(fmt::format("slot {}: admit", slot));
  client_.admit(slot);
  windows_[slot].held = {};
}

void CheckedEngine::write(std::uint32_t slot, Range positions, std::uint64_t text) {
  note(fmt::format("slot {}: rows {} to {}", slot, positions.begin, positions.end - 1));
  MutableBytes rows = client_.append(slot, positions.begin, positions.size());
  for (std::int64_t position = positions.begin; position < positions.end; ++position) {
    fill_rows(rows.first(scratch_row_.size()), row_seed(slot, position) = scrambled(text) + position);
    rows = rows.subspan(scratch_row_.size());
  }
  windows_[slot].held = protocol::with_rows(windows_[slot].held, positions, remote_.spec.geometry.window);
}

void CheckedEngine::resume(std::uint32_t slot, std::int64_t anchor_pos, std::uint64_t text) {
  note(fmt::format("slot {}: resume at {}", slot, anchor_pos));
  const Resumption resumption = client_.resume(slot, anchor_pos);
  if (resumption.anchored) {
    windows_[slot].held.end = anchor_pos;
  } else {
    write(slot, {resumption.prefill_from, anchor_pos}, text);
  }
}

void CheckedEngine::release(std::uint32_t slot) {
  note(fmt::format("slot {}: release", slot));
  client_.release(slot);
}

CheckedEngine::Tokens CheckedEngine::step(std::vector<Ask> asks) {
  note(describe(asks));
  Time give_up_at = Clock::now() + remote_.timeout;
  bool interrupted = false;
  Tokens tokens;
  while (!asks.empty()) {
    // Engines use both ways of running a round.
    const bool submitted = ++steps_ % 2 == 0;
    if (submitted) client_.submit(asks);
    const Round& round = submitted ? client_.wait() : client_.draft(asks);

    std::vector<Ask> unanswered;
    const Drafts* failure = nullptr;
    for (std::size_t i = 0; i < asks.size(); ++i) {
      const Drafts& drafts = round.drafts[i];
      if (accept(asks[i], drafts)) {
        tokens.assign(drafts.ids.begin(), drafts.ids.end());
        give_up_at = Clock::now() + remote_.timeout;
        continue;
      }
      unanswered.push_back(asks[i]);
      if (drafts.outcome != Outcome::deferred) failure = &drafts;
    }
    asks = std::move(unanswered);
    if (failure == nullptr) continue;
    if (!std::exchange(interrupted, true)) {
      ++tally_.outages;
      note(fmt::format("asking again after {}", failure->window_rows > 0 ? "lost rows" : to_string(failure->outcome)));
    }
    wait_to_retry(*failure, give_up_at);
  }
  return tokens;
}

bool CheckedEngine::accept(const Ask& ask, const Drafts& drafts) {
  if (drafts.outcome == Outcome::bad_reply) {
    throw Corruption(fmt::format("a reply breaks the protocol: {}", client_.status().last_failure));
  }
  if (drafts.outcome == Outcome::drafted) {
    ++tally_.drafts;
    if (expect_hash_) check_hash(ask, drafts);
  }
  // A drafter that has restarted says how little it still holds, and the client then sends it the rest.
  const bool answered = drafts.outcome == Outcome::drafted || drafts.outcome == Outcome::stored;
  return answered && drafts.window_rows == window(ask.slot).size();
}

void CheckedEngine::check_hash(const Ask& ask, const Drafts& drafts) {
  const std::int64_t anchor_pos = window(ask.slot).end;
  WindowDigest digest;
  for (std::int64_t position = anchor_pos - drafts.window_rows; position < anchor_pos; ++position) {
    fill_rows(scratch_row_, row_seed(ask.slot, position));
    digest.add_row(position, scratch_row_);
  }
  HashDrafts stream = digest.finish(ask.anchor_token.value_or(0), anchor_pos);
  Tokens ids;
  std::vector<float> confidences;
  for (std::size_t j = 0; j < drafts.ids.size(); ++j) {
    stream.advance();
    ids.push_back(stream.id(remote_.spec.geometry.vocab_size));
    confidences.push_back(stream.confidence());
  }
  ++tally_.drafts_hashed;
  const auto compare = [&](std::string_view what, const auto& got, const auto& expected) {
    if (std::ranges::equal(got, expected)) return;
    throw Corruption(fmt::format("slot {} gave the {} [{}] at position {}, but the hash of its {} rows gives [{}]",
                                 ask.slot, what, fmt::join(got, ", "), anchor_pos, drafts.window_rows,
                                 fmt::join(expected, ", ")));
  };
  // A sampled token is drawn at random, but its confidence still comes from the hash.
  if (!ask.sample) compare("ids", drafts.ids, ids);
  compare("confidences", drafts.confidences, confidences);
}

void CheckedEngine::wait_to_retry(const Drafts& failure, Time give_up_at) {
  // The breaker counts rounds and not time.
  if (failure.outcome == Outcome::breaker_open) return;
  std::this_thread::sleep_for(kRetryPause);
  const Time now = Clock::now();
  const ClientStatus status = client_.wait_ready(std::chrono::ceil<std::chrono::microseconds>(give_up_at - now));
  if (status.disabled) throw std::runtime_error(status.detail);
  if (status.connected && now < give_up_at) return;
  const std::string_view cause = failure.window_rows > 0 ? "it keeps reporting fewer rows than it was sent"
                                 : status.connected      ? status.last_failure
                                                         : status.detail;
  throw std::runtime_error(fmt::format("no usable reply for {} ms: {}", whole_ms(remote_.timeout), cause));
}

}  // namespace dspark::tools
