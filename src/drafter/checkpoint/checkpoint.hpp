#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "drafter/checkpoint/config.hpp"
#include "drafter/checkpoint/folder.hpp"
#include "drafter/checkpoint/lender.hpp"
#include "drafter/checkpoint/stored.hpp"
#include "drafter/checkpoint/tensors.hpp"
#include "dspark/spec.hpp"

namespace dspark::checkpoint {

struct Source {
  /// Each is a folder or a hub id. The target is used only for what the drafter's own files lack.
  std::string drafter;
  std::string target;
  Download download;
  /// For the families whose packagings disagree on them, these take the place of the config's.
  std::optional<std::vector<std::int32_t>> taps = std::nullopt;
};

/// The one reader of checkpoints, in any packaging. Every refusal is a ConfigError that names the file at fault.
///
/// It opens in three stages, each of which includes those before it: the constructor, `open_weights` and `borrow`.
class Checkpoint {
 public:
  /// Reads the config, and the target's if the taps follow from its depth.
  explicit Checkpoint(Source source);
  /// Reads the headers, and requires exactly the tensors that the config calls for, less those that can be borrowed.
  void open_weights();
  /// Finds those in the target. The model is final after this.
  void borrow();

  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] const Model& model() const { return config_.model; }
  /// Throws ConfigError, naming `torch:`, unless the native drafter serves the model as far as it is known.
  void require_native() const;
  [[nodiscard]] bool is_on_hub() const { return folder_.is_on_hub(); }
  /// After `open_weights`: the tables that the drafter lacks.
  [[nodiscard]] const std::vector<std::string>& borrowed() const { return borrowed_; }
  /// The one given, or else the hub id in the config. May be empty.
  [[nodiscard]] std::string target() const;

  // These need `borrow`.

  /// The protocol's digest of the drafter's files and the borrowed tables. Reads them all.
  [[nodiscard]] Identity identity() const;
  /// The token that each logit stands for, in ascending order.
  [[nodiscard]] const std::vector<std::int32_t>& draft_tokens() const { return draft_tokens_; }
  /// One of `needed_tensors`, by its name. Its type is BF16, F16 or F32, unless the model is quantised. A matrix may
  /// then be F8_E4M3, or I8 for two FP4 numbers a byte. Its scales are F32, BF16 or F8_E8M0, under the name `beside`
  /// it, "scale".
  [[nodiscard]] const StoredTensor& stored(const std::string& name) const { return tensors_.at(name).place.stored; }
  [[nodiscard]] std::uint64_t stored_bytes() const;
  /// Gives a tensor's bytes, with the rows in the model's order. Refuses a value that is not finite.
  void read(const std::string& name, MutableBytes to) const;

 private:
  struct Found {
    Needed needed;
    Located place;
  };

  Lender& lender();
  void add(const Needed& needed, const Located& place);
  std::string add_quantised(const Needed& needed, const Stored& stored);
  void add_any_type(const Needed& needed, const Located& place);
  void choose_taps();
  void read_draft_tokens(const Stored& stored);
  [[nodiscard]] std::vector<std::size_t> stored_rows(const Needed& needed) const;

  Source source_;
  Folder folder_;
  std::optional<Lender> lender_;
  Config config_;
  std::map<std::string, Found> tensors_;
  std::vector<std::string> borrowed_;
  std::vector<std::int32_t> draft_tokens_;
  /// For each draft token, its row in the files. Empty if they are in order there.
  std::vector<std::size_t> draft_token_rows_;
};

}  // namespace dspark::checkpoint
