#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

namespace dspark::engine {

/// The chance that a draft stands if those before it did, learnt from the drafts that have been judged.
///
/// A drafter's confidence can be too high, too low or always the same, so it only sorts drafts into levels. Each
/// level's rate is learnt slowly. It is multiplied by a factor for the draft's place in its block, which is learnt
/// quickly and so also follows a change of the traffic.
class Acceptance {
 public:
  /// Nothing for a draft whose confidence must not be looked at.
  using Confidence = std::optional<float>;

  explicit Acceptance(std::uint32_t max_drafts);

  [[nodiscard]] float chance(std::uint32_t place, Confidence confidence) const;
  void judge(std::uint32_t place, Confidence confidence, bool stood);
  /// Brings `chance` up to date with the verdicts since the last call, and lets older ones fade.
  void learn();
  /// After a pause, what was learnt should give way to the first few verdicts.
  void doubt();

 private:
  static constexpr std::size_t kLevels = 10;

  struct Tally {
    float stood = 0;
    /// For a level, the drafts that were judged. For a place, how many of them should have stood by their levels.
    float weight = 0;
    float estimate = 1;

    void scale(float factor) {
      stood *= factor;
      weight *= factor;
    }
  };

  static std::size_t level_of(Confidence confidence);
  void estimate();

  /// The last is for drafts without a confidence.
  std::array<Tally, kLevels + 1> levels_{};
  std::vector<Tally> places_;
  bool has_verdicts_ = false;
};

}  // namespace dspark::engine
