// `buggy_worker BUG`: the hash drafter with a planted bug, for hammer to find. Prints its port, and serves the tests'
// small geometry until standard input ends.
#include <algorithm>
#include <iostream>

#include "dspark/server.hpp"

namespace dspark {
namespace {

class BuggyDrafter final : public Drafter {
 public:
  BuggyDrafter(const Spec& spec, std::string bug) : inner_(make_hash_drafter(spec)), bug_(std::move(bug)) {}

  [[nodiscard]] Spec spec() const override { return inner_->spec(); }
  void reset(std::uint32_t slot) override { highest_end_.at(slot) = 0; }

  void step(const Batch& batch) override {
    std::vector<Entry> entries(batch.entries.begin(), batch.entries.end());
    for (Entry& entry : entries) {
      std::int64_t& highest_end = highest_end_.at(entry.slot);
      const bool rewrites = entry.row_count > 0 && entry.anchor_pos < highest_end;
      highest_end = std::max(highest_end, entry.anchor_pos);
      has_rewritten_ |= rewrites;
      const bool drops_rows = (bug_ == "keeps-rolled-back-rows" && rewrites) ||
                              (bug_ == "stops-storing-after-a-rollback" && has_rewritten_) ||
                              (bug_ == "stores-nothing-in-slot-3" && entry.slot == 3);
      if (drops_rows) entry.row_count = 0;
    }
    Batch changed = batch;
    changed.entries = entries;
    inner_->step(changed);
  }

 private:
  std::unique_ptr<Drafter> inner_;
  std::string bug_;
  std::array<std::int64_t, kMaxSlots> highest_end_{};
  bool has_rewritten_ = false;
};

}  // namespace
}  // namespace dspark

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  using namespace dspark;
  if (argc != 2) return 2;
  Spec spec{
      .geometry = {.hidden = 8, .taps = {1, 2}, .window = 8, .num_spec = 4, .vocab_size = 500, .noise_token = 499}};
  spec.identity.fill(0xab);
  BuggyDrafter drafter(spec, argv[1]);
  const Server server({.network = {.listen = {"127.0.0.1:0"}, .rdma = RdmaUse::off, .spin = {}}}, drafter);
  std::cout << server.port() << '\n' << std::flush;
  std::cin.get();
}
