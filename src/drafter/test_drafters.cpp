// The two drafters that need no model.
#include <limits>
#include <numeric>

#include "drafter/hash_rule.hpp"
#include "drafter/row_ring.hpp"
#include "dspark/sampler.hpp"

namespace dspark {
namespace {

Spec offering_everything(Spec spec) {
  spec.geometry.validate();
  spec.offers_greedy = spec.offers_margins = true;
  spec.offers_sampling = spec.geometry.vocab_size >= kSupportSize;
  return spec;
}

class NullDrafter final : public Drafter {
 public:
  explicit NullDrafter(const Spec& spec) : spec_(offering_everything(spec)) {}

  [[nodiscard]] Spec spec() const override { return spec_; }
  [[nodiscard]] bool reads_step_ids() const override { return true; }

  void step(const Batch& batch) override {
    // Even zeros need a distribution that they could have been drawn from.
    for (std::size_t at = 0; at < batch.results.q.size(); at += kSupportSize) {
      std::iota(&batch.results.support[at], &batch.results.support[at] + kSupportSize, 0);
      batch.results.q[at] = 1;
    }
  }

 private:
  Spec spec_;
};

class HashDrafter final : public Drafter {
 public:
  explicit HashDrafter(const Spec& spec) : spec_(offering_everything(spec)), ring_(spec_.geometry) {}

  [[nodiscard]] Spec spec() const override { return spec_; }
  [[nodiscard]] bool reads_step_ids() const override { return true; }

  void prepare(const Arena& /*arena*/) override { WindowDigest().finish(0, 0); }

  void begin_session(std::uint32_t /*max_model_len*/, Mode mode) override {
    if (mode == Mode::sampled) logits_.resize(spec_.geometry.vocab_size);
  }

  void reset(std::uint32_t slot) override { ring_.reset(slot); }

  void step(const Batch& batch) override {
    for (std::size_t i = 0; i < batch.entries.size(); ++i) {
      ring_.store(batch.entries[i], batch.rows);
      if (batch.entries[i].wanted > 0) draft(batch, i);
    }
  }

 private:
  void draft(const Batch& batch, std::size_t index) {
    const Entry& entry = batch.entries[index];
    const Results& out = batch.results;
    WindowDigest digest;
    for (auto position = entry.range.begin; position < entry.range.end; ++position) {
      digest.add_row(position, ring_.row(entry.slot, position));
    }
    HashDrafts drafts = digest.finish(entry.anchor_token, entry.anchor_pos);
    for (std::uint32_t j = 0; j < entry.wanted; ++j) {
      const std::size_t at = index * spec_.geometry.num_spec + j;
      drafts.advance();
      out.ids[at] = drafts.id(spec_.geometry.vocab_size);
      out.confidences[at] = out.margins[at] = drafts.confidence();
      if (entry.sample == 0) continue;
      out.ids[at] = sample(logits_for(drafts), {entry.sampling_key, entry.step_id, entry.anchor_pos + j},
                           out.support.subspan(at * kSupportSize).first<kSupportSize>(),
                           out.q.subspan(at * kSupportSize).first<kSupportSize>())
                        .value_or(-1);
    }
  }

  /// The greedy draft leads, and a few more tokens than the sampler keeps follow it.
  std::span<const float> logits_for(const HashDrafts& greedy) {
    constexpr int kRivals = 40;
    const std::uint32_t vocab_size = spec_.geometry.vocab_size;
    std::fill(logits_.begin(), logits_.end(), -std::numeric_limits<float>::infinity());
    HashDrafts rival = greedy.branch();
    for (int i = 0; i < kRivals; ++i) {
      rival.advance();
      logits_[static_cast<std::size_t>(rival.id(vocab_size))] = -4 * rival.confidence();
    }
    logits_[static_cast<std::size_t>(greedy.id(vocab_size))] = 1;
    return logits_;
  }

  Spec spec_;
  RowRing ring_;
  std::vector<float> logits_;
};

}  // namespace

std::unique_ptr<Drafter> make_hash_drafter(const Spec& spec) { return std::make_unique<HashDrafter>(spec); }
std::unique_ptr<Drafter> make_null_drafter(const Spec& spec) { return std::make_unique<NullDrafter>(spec); }

}  // namespace dspark
