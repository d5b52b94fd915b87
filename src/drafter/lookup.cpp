#include "drafter/lookup.hpp"

#include <algorithm>
#include <numeric>

#include "base/slot_memory.hpp"
#include "protocol/spec_fields.hpp"

namespace dspark {
namespace {

using Tokens = std::span<const std::int32_t>;

/// Bounds the search. A longer match predicts no better.
constexpr std::size_t kLongestMatch = 64;

struct Match {
  /// In tokens, counting the anchor.
  std::size_t length = 0;
  /// Where in the text it has the anchor's token.
  std::size_t last = 0;
};

/// The longest stretch of `text` that equals the end of `text` followed by `anchor`. The newest wins a tie.
Match longest_match(Tokens text, std::int32_t anchor) {
  Match best;
  for (std::size_t last = text.size(); last-- > 0 && best.length < kLongestMatch;) {
    if (text[last] != anchor) continue;
    const std::size_t limit = std::min(last + 1, kLongestMatch);
    std::size_t length = 1;
    while (length < limit && text[last - length] == text[text.size() - length]) ++length;
    if (length > best.length) best = {length, last};
  }
  return best;
}

/// How often a match of this length goes on for one more token. bench/lookup/run.py compares it with what happens.
float chance_to_continue(std::size_t length) { return 1 - 1 / static_cast<float>(length); }

/// After a short match, more drafts would be too seldom right to pay for checking them.
std::size_t worthwhile_drafts(std::size_t length, std::size_t wanted) {
  if (length < 2) return 0;
  return length == 2 ? 1 : wanted;
}

/// The distribution of a draft that was not left to chance.
void write_certain(std::int32_t token, std::span<std::int32_t> support, std::span<float> q) {
  const std::int32_t first = std::max(0, token + 1 - static_cast<std::int32_t>(kSupportSize));
  std::iota(support.begin(), support.end(), first);
  q[static_cast<std::size_t>(token - first)] = 1;
}

class LookupDrafter final : public Drafter {
 public:
  explicit LookupDrafter(const PartialSpec& given)
      : spec_(lookup_spec(given)),
        window_was_given_(given.window.has_value()),
        rings_(spec_.geometry.max_slots, spec_.geometry.window * sizeof(std::int32_t), SlotMemory::Layout::mirrored) {}

  [[nodiscard]] Spec spec() const override { return spec_; }
  [[nodiscard]] bool accepts_smaller_window() const override { return !window_was_given_; }
  [[nodiscard]] bool reads_step_ids() const override { return true; }

  void reset(std::uint32_t slot) override { rings_.discard(slot); }

  void step(const Batch& batch) override {
    for (std::size_t index = 0; index < batch.entries.size(); ++index) {
      const Entry& entry = batch.entries[index];
      std::int32_t* added = tokens_from(entry.slot, entry.first_pos);
      for (std::uint32_t row = 0; row < entry.row_count; ++row) {
        added[row] = batch.format.token_of(batch.rows, entry.first_row + row);
      }
      if (entry.wanted > 0) draft(entry, batch.results, index * spec_.geometry.num_spec);
    }
  }

 private:
  /// A whole window lies in one piece from there on.
  [[nodiscard]] std::int32_t* tokens_from(std::uint32_t slot, std::int64_t position) const {
    const std::size_t offset = static_cast<std::size_t>(position) * sizeof(std::int32_t) % rings_.slot_bytes();
    return reinterpret_cast<std::int32_t*>(&rings_.of(slot)[offset]);
  }

  void draft(const Entry& entry, const Results& results, std::size_t first) const {
    const Geometry& geometry = spec_.geometry;
    const Tokens text(tokens_from(entry.slot, entry.range.begin), entry.range.size());
    const Match match = longest_match(text, entry.anchor_token);
    // What follows the match runs into the anchor, and then repeats.
    const Tokens following = text.subspan(std::min(match.last + 1, text.size()));
    std::size_t guesses = worthwhile_drafts(match.length, entry.wanted);
    for (std::size_t draft = 0, at = first; draft < entry.wanted; ++draft, ++at) {
      const std::size_t index = draft % (following.size() + 1);
      const std::int32_t token = index < following.size() ? following[index] : entry.anchor_token;
      // Such as a part of an image.
      if (static_cast<std::uint32_t>(token) >= geometry.vocab_size) guesses = 0;
      results.ids[at] = draft < guesses ? token : static_cast<std::int32_t>(geometry.noise_token);
      results.confidences[at] = draft < guesses ? chance_to_continue(match.length + draft) : 0;
      if (entry.sample == 0) continue;
      write_certain(results.ids[at], results.support.subspan(at * kSupportSize, kSupportSize),
                    results.q.subspan(at * kSupportSize, kSupportSize));
    }
  }

  Spec spec_;
  bool window_was_given_;
  /// Each slot's tokens.
  SlotMemory rings_;
};

}  // namespace

Spec lookup_spec(const PartialSpec& given) {
  // The vocabulary holds any target's. Its last token, which stands for "no guess", is then one that the target lacks,
  // and an engine's drafts end before such a token.
  const Geometry any_target = {.hidden = 1,
                               .taps = {},
                               .window = 16384,
                               .num_spec = 7,
                               .vocab_size = 1U << 24,
                               .max_slots = kMaxExtendedSlots,
                               .max_rows = 16384};
  Spec spec = protocol::overlay(given, {.geometry = any_target});
  spec.geometry.noise_token = given.noise_token.value_or(spec.geometry.vocab_size - 1);
  spec.geometry.reads_tokens = true;
  spec.geometry.validate();
  spec.offers_sampling = spec.geometry.vocab_size >= kSupportSize;
  return protocol::reconcile(given, spec);
}

std::unique_ptr<Drafter> make_lookup_drafter(const PartialSpec& given) {
  return std::make_unique<LookupDrafter>(given);
}

}  // namespace dspark
