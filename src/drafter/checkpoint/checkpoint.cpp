#include "drafter/checkpoint/checkpoint.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "base/setting_error.hpp"
#include "drafter/checkpoint/identity.hpp"

namespace dspark::checkpoint {
namespace {

constexpr const char* kMaskEmbeddingFile = "mask_embedding.pt";
constexpr const char* kTokenOffsets = "d2t";
/// So many neighbours in a row of an FP4 matrix share a scale.
constexpr std::size_t kFp4Group = 32;
/// Below this, the usual taps of EAGLE-3 would not be three different layers in order.
constexpr std::size_t kShallowestForUsualTaps = 7;

/// A value is not finite if its exponent is all ones. FP8 with a mantissa needs that to be all ones too.
template <typename Bits>
bool no_full_exponent(Bytes values, Bits exponent) {
  Bits largest = 0;
  for (std::size_t at = 0; at < values.size(); at += sizeof(Bits)) {
    largest = std::max(largest, static_cast<Bits>(load<Bits>(values, at) & exponent));
  }
  return largest != exponent;
}

bool all_finite(Bytes values, std::string_view dtype) {
  if (dtype == "I8") return true;
  if (dtype.starts_with("F8")) return no_full_exponent<std::uint8_t>(values, dtype == "F8_E4M3" ? 0x7F : 0xFF);
  if (dtype == "F32") return no_full_exponent<std::uint32_t>(values, 0x7F80'0000);
  return no_full_exponent<std::uint16_t>(values, dtype == "F16" ? 0x7C00 : 0x7F80);
}

}  // namespace

Checkpoint::Checkpoint(Source source) : source_(std::move(source)), folder_(source_.drafter, source_.download) {
  const std::string text = folder_.config().text(kMaxConfigBytes);
  const auto of_target = [this](const Config& so_far, const char* key) {
    config_.named_target = so_far.named_target;
    return target().empty() ? Json() : lender().setting(key);
  };
  config_ = folder_.config().blaming([&] { return parse_config(text, of_target); });
  choose_taps();
}

void Checkpoint::choose_taps() {
  Model& model = config_.model;
  if (source_.taps && (model.family == Family::eagle3 || model.family == Family::multi_stream)) {
    const std::size_t count = model.taps.empty() ? 3 : model.taps.size();
    if (source_.taps->size() != count) {
      throw SettingError({"taps"}, fmt::format("{} reads {} taps; give that many", folder_.name(), count));
    }
    model.taps = *source_.taps;
  }
  if (!model.taps.empty()) return;
  const Json layers = target().empty() ? Json() : lender().setting("num_hidden_layers");
  const std::size_t depth = layers.is_number_unsigned() && layers <= kMaxSize ? layers.get<std::size_t>() : 0;
  if (depth < kShallowestForUsualTaps) {
    throw SettingError(
        {"target", "taps"},
        fmt::format("{} lists no taps, so they follow from the depth of its target; give the folder or hub "
                    "id of a target with {} layers or more, or the taps",
                    folder_.name(), kShallowestForUsualTaps));
  }
  model.taps = {1, static_cast<std::int32_t>(depth / 2 - 1), static_cast<std::int32_t>(depth - 4)};
}

void Checkpoint::require_native() const {
  if (model().runs_natively()) return;
  throw ConfigError(fmt::format("{0} is {1}{2}, which dspark: does not serve; use --drafter torch:{0}", folder_.name(),
                                model().is_quantised ? "a quantised " : "", config_.packaging.name));
}

void Checkpoint::open_weights() {
  if (!tensors_.empty()) return;
  if (folder_.has(kMaskEmbeddingFile)) {
    throw ConfigError(
        fmt::format("{} has a {}, a trained input in a pickle, which is never loaded; without it the "
                    "drafts would be wrong, so use another checkpoint",
                    folder_.name(), kMaskEmbeddingFile));
  }
  const Stored stored = drafters_tensors(folder_, config_);
  complete_from(stored, config_);
  const Model& model = config_.model;
  read_draft_tokens(stored);

  std::set<std::string> used = {kTokenOffsets};
  for (const Needed& needed : needed_tensors(config_)) {
    used.insert(needed.stored_name);
    if (const auto found = stored.find(needed.stored_name); found != stored.end()) {
      const std::string& dtype = found->second.stored.dtype;
      const bool may_be_quantised = needed.is_matrix && needed.name != kOutputTable && model.scale_block[0] > 0;
      if (may_be_quantised && (dtype == "F8_E4M3" || (dtype == "I8" && model.family == Family::multi_stream))) {
        used.insert(add_quantised(needed, stored));
      } else {
        add(needed, found->second);
      }
    } else if ((needed.name == kEmbedding || needed.name == kOutputTable) && needed.shape[0] == model.vocab_size) {
      borrowed_.push_back(needed.name);
    } else {
      const bool is_packed = stored.contains(sibling(needed.stored_name, "qweight")) ||
                             stored.contains(sibling(needed.stored_name, "weight_packed"));
      throw ConfigError(fmt::format("{}: missing tensor {}{}", folder_.name(), needed.stored_name,
                                    is_packed ? ", which is quantised there; use a checkpoint that has it whole" : ""));
    }
  }
  for (const auto& [name, place] : stored) {
    if (used.contains(name)) continue;
    place.file->refuse(fmt::format("tensor {} has no place in the model that {} describes", name, kConfigFile));
  }
}

void Checkpoint::add(const Needed& needed, const Located& place) {
  const StoredTensor& stored = place.stored;
  // Anything narrower is quantised, and means nothing without scales that the drafters do not apply.
  if (stored.dtype != "BF16" && stored.dtype != "F16" && stored.dtype != "F32") {
    place.file->refuse(fmt::format("tensor {} is {}; use a checkpoint in bfloat16, float16 or float32",
                                   needed.stored_name, stored.dtype));
  }
  add_any_type(needed, place);
}

/// Gives the stored name of its scales.
std::string Checkpoint::add_quantised(const Needed& needed, const Stored& stored) {
  const Located& values = stored.at(needed.stored_name);
  const bool is_fp4 = values.stored.dtype == "I8";
  const auto [rows, columns] = is_fp4 ? std::array{std::size_t{1}, kFp4Group} : config_.model.scale_block;
  const char* ending = config_.model.family == Family::multi_stream ? "scale" : "weight_scale_inv";
  const Needed scales = {sibling(needed.name, "scale"),
                         sibling(needed.stored_name, ending),
                         {(needed.shape[0] + rows - 1) / rows, (needed.shape[1] + columns - 1) / columns}};
  const auto found = stored.find(scales.stored_name);
  if (found == stored.end() || (is_fp4 && needed.shape[1] % kFp4Group != 0)) {
    values.file->refuse(fmt::format("tensor {} is quantised, but not in blocks with their scales in {}",
                                    needed.stored_name, scales.stored_name));
  }
  found->second.stored.dtype == "F8_E8M0" ? add_any_type(scales, found->second) : add(scales, found->second);
  Needed packed = needed;
  if (is_fp4) packed.shape[1] /= 2;
  add_any_type(packed, values);
  config_.model.is_quantised = true;
  return scales.stored_name;
}

void Checkpoint::add_any_type(const Needed& needed, const Located& place) {
  const StoredTensor& stored = place.stored;
  if (stored.shape != needed.shape) {
    place.file->refuse(fmt::format("tensor {} has shape [{}], but {} calls for [{}]", needed.stored_name,
                                   fmt::join(stored.shape, ", "), kConfigFile, fmt::join(needed.shape, ", ")));
  }
  tensors_[needed.name] = {needed, place};
}

void Checkpoint::read_draft_tokens(const Stored& stored) {
  const Model& model = config_.model;
  std::vector<std::int64_t> offsets(model.draft_vocab_size);
  const auto found = stored.find(kTokenOffsets);
  if (found != stored.end()) {
    const auto& [file, tensor] = found->second;
    if (tensor.dtype != "I64" || tensor.shape != Shape{offsets.size()}) {
      file->refuse(fmt::format("tensor d2t must be int64, with a value for each of {} draft tokens", offsets.size()));
    }
    file->read(tensor.offset, std::as_writable_bytes(std::span(offsets)));
  } else if (model.draft_vocab_size != model.vocab_size) {
    throw ConfigError(fmt::format("{}: missing tensor d2t, which a smaller draft_vocab_size needs", folder_.name()));
  }

  // Sampled drafts list their support in the order of the logits, and the protocol wants it ascending.
  const auto token_of = [&](std::size_t row) { return row + static_cast<std::size_t>(offsets[row]); };
  std::vector<std::size_t> rows(offsets.size());
  std::iota(rows.begin(), rows.end(), 0);
  std::ranges::sort(rows, {}, token_of);
  for (const std::size_t row : rows) {
    const auto token = static_cast<std::int32_t>(token_of(row));
    if (token_of(row) >= model.vocab_size || (!draft_tokens_.empty() && token == draft_tokens_.back())) {
      found->second.file->refuse("tensor d2t names a token twice, or one outside the vocabulary");
    }
    draft_tokens_.push_back(token);
  }
  if (!std::ranges::is_sorted(rows)) draft_token_rows_ = std::move(rows);
}

std::string Checkpoint::target() const {
  return source_.target.empty() && is_hub_id(config_.named_target) ? config_.named_target : source_.target;
}

Lender& Checkpoint::lender() { return lender_ ? *lender_ : lender_.emplace(target(), source_.download); }

void Checkpoint::borrow() {
  open_weights();
  if (borrowed_.empty() || tensors_.contains(borrowed_.back())) return;
  if (target().empty()) {
    throw SettingError({"target"},
                       fmt::format("{} borrows {} from its target model; give the target's folder or hub id",
                                   folder_.name(), fmt::join(borrowed_, " and ")));
  }
  for (const Needed& needed : needed_tensors(config_)) {
    if (!tensors_.contains(needed.name)) add(needed, lender().lend(needed.name, config_));
  }
}

Identity Checkpoint::identity() const {
  std::vector<Extent> extents;
  if (config_.is_built_in()) {
    // Its shards hold much else.
    extents.push_back({kConfigFile, &folder_.config(), 0, folder_.config().size()});
    for (const auto& [name, found] : tensors_) {
      const auto& [file, stored] = found.place;
      extents.push_back({found.needed.stored_name, file.get(), stored.offset, stored.bytes});
    }
    std::ranges::sort(extents, {}, &Extent::name);
    return digest(extents);
  }
  for (const auto& [name, file] : folder_.files()) extents.push_back({name, file.get(), 0, file->size()});
  // The tables themselves, so that it does not matter how the target is cut into shards.
  for (const std::string& name : borrowed_) {
    const auto& [file, stored] = tensors_.at(name).place;
    extents.push_back({"target/" + name, file.get(), stored.offset, stored.bytes});
  }
  return digest(extents);
}

std::uint64_t Checkpoint::stored_bytes() const {
  std::uint64_t bytes = 0;
  for (const auto& [name, found] : tensors_) bytes += found.place.stored.bytes;
  return bytes;
}

/// For each of the model's rows, the stored one. Empty if they are the same.
std::vector<std::size_t> Checkpoint::stored_rows(const Needed& needed) const {
  if (needed.rows == Needed::Rows::draft_tokens) return draft_token_rows_;
  std::vector<std::size_t> rows;
  if (needed.rows == Needed::Rows::head_entries && config_.interleaved_heads) {
    // With the even entries of each head first, the model's pairs are the ones that the checkpoint means.
    const std::size_t head_dim = config_.model.head_dim;
    for (std::size_t row = 0; row < needed.shape.front(); ++row) {
      const std::size_t entry = row % head_dim;
      rows.push_back(row - entry + 2 * entry % head_dim + 2 * entry / head_dim);
    }
  }
  return rows;
}

void Checkpoint::read(const std::string& name, MutableBytes to) const {
  const auto& [needed, place] = tensors_.at(name);
  const auto& [file, stored] = place;
  if (to.size() != stored.bytes) throw UsageError(fmt::format("tensor {} takes {} bytes", name, stored.bytes));
  const std::vector<std::size_t> rows = stored_rows(needed);
  const std::size_t row_bytes = to.size() / needed.shape.front();
  if (rows.empty()) file->read(stored.offset, to);
  for (std::size_t row = 0; row < rows.size(); ++row) {
    file->read(stored.offset + rows[row] * row_bytes, to.subspan(row * row_bytes, row_bytes));
  }
  if (!all_finite(to, stored.dtype)) file->refuse(fmt::format("tensor {} holds NaN or infinity", needed.stored_name));
}

}  // namespace dspark::checkpoint
