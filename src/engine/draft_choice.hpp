#pragma once

#include <span>
#include <vector>

#include "engine/timing.hpp"

namespace dspark::engine {

/// One request's drafts of a round.
struct Offer {
  /// Each draft's chance to stand if those before it did.
  std::span<const float> chances;
  /// All are verified, whether that pays or not.
  bool is_fixed = false;
  /// The result: how many to verify.
  std::uint32_t count = 0;
};

/// The steps that the engine has graphs for. A graph needs the same number of drafts for every request.
class Graphs {
 public:
  /// For each number of drafts, the most requests that have a graph.
  explicit Graphs(std::vector<std::uint32_t> requests_by_drafts);

  /// A step without drafts counts too: it is what the engine would run with no drafter.
  [[nodiscard]] bool has(double requests, std::uint32_t drafts) const;
  /// Whether a step of so many tokens runs without a graph, whatever its shape.
  [[nodiscard]] bool is_beyond(double tokens) const { return tokens > max_tokens_; }

 private:
  std::vector<std::uint32_t> requests_by_drafts_;
  std::uint32_t max_tokens_ = 0;
};

/// Chooses which drafts of a round to verify: the likeliest of all requests, as many as give the most tokens a second.
class DraftChoice {
 public:
  DraftChoice(std::uint32_t max_drafts, Graphs graphs);

  /// Adds up the drafts that are worth a thought. `requests` also counts those that have none.
  void survey(std::span<const Offer> offers, std::uint32_t requests);
  /// For each place in a block, how many of the surveyed drafts there are expected to stand.
  [[nodiscard]] std::span<const double> gains() const { return gain_by_place_; }
  /// The steps will have another number of requests, so one without drafts is soon due.
  void cadence_changed() { rounds_ = 0; }
  /// Sets the counts of the surveyed offers. Gives the number to pad every request to, for a graph, or else 0.
  std::uint32_t choose(std::span<Offer> offers, const Timing& timing, Cadence cadence);

  [[nodiscard]] const Graphs& graphs() const { return graphs_; }

 private:
  static constexpr std::uint32_t kGrades = 64;

  struct Sum {
    double tokens = 0;
    double gain = 0;
  };
  /// Either `width` drafts of every request, or those from `lowest_grade` on.
  struct Candidate {
    double tokens = 0;
    double tokens_per_s = 0;
    std::uint32_t width = 0;
    std::uint32_t lowest_grade = kGrades;
  };

  template <typename Visit>
  static void for_each_likely(const Offer& offer, Visit visit);
  void list_candidates(const Timing& timing, Cadence cadence);
  const Candidate& best_or_trial();

  Graphs graphs_;
  std::uint32_t requests_ = 0;
  /// What runs in any case: the anchors and the fixed drafts.
  Sum fixed_;
  std::uint32_t widest_fixed_ = 0;
  /// A grade is a range of the chance that a draft and all before it stand.
  std::array<Sum, kGrades> by_grade_{};
  std::vector<double> gain_by_place_;
  std::vector<Candidate> candidates_;
  std::uint32_t rounds_ = 0;
  std::uint32_t rounds_since_trial_ = 0;
  bool tries_more_next_ = false;
};

}  // namespace dspark::engine
