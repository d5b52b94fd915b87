#include "drafter/native/checkpoint.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <algorithm>
#include <utility>

#include "base/log.hpp"
#include "base/setting_error.hpp"
#include "base/text.hpp"

namespace dspark::native {
namespace {

constexpr const char* kConfigFile = "config.json";
constexpr const char* kWeightsFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

/// Runs `read`, and puts the file's name in front of any refusal, which may quote the file.
template <typename Read>
auto blaming(const std::filesystem::path& file, const Read& read) {
  try {
    return read();
  } catch (const ConfigError& error) {
    constexpr std::size_t kMaxQuoted = 400;
    const std::string_view reason = error.what();
    throw ConfigError(fmt::format("{}: {}", file.string(), printable(reason.substr(0, kMaxQuoted))));
  }
}

bool is_there(const std::filesystem::path& path) {
  std::error_code unreadable;
  // If it cannot be looked at, opening it will say why.
  return std::filesystem::exists(path, unreadable) || unreadable;
}

/// OpenSSL's, since it uses the CPU's SHA instructions.
class Sha256 {
 public:
  Sha256() { check(context_ && EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr) == 1); }

  void add(Bytes bytes) { check(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1); }
  Identity finish() {
    Identity digest{};
    check(EVP_DigestFinal_ex(context_.get(), digest.data(), nullptr) == 1);
    return digest;
  }

 private:
  static void check(bool worked) {
    if (!worked) throw SettingError({"identity"}, "OpenSSL cannot compute SHA-256 here; give the identity");
  }

  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

/// Says how far hashing has come after every 256 MiB, so a small checkpoint says nothing.
class Progress {
 public:
  explicit Progress(std::size_t total_bytes) : total_bytes_(total_bytes) {}

  void advance(std::size_t bytes) {
    constexpr std::size_t kStepBytes = std::size_t{256} << 20;
    const std::size_t before = std::exchange(done_bytes_, done_bytes_ + bytes);
    if (before / kStepBytes == done_bytes_ / kStepBytes) return;
    log::info("hashing the checkpoint for its identity: {} % of {} (giving one skips this)",
              100 * done_bytes_ / total_bytes_, mib_text(total_bytes_));
  }

 private:
  std::size_t total_bytes_;
  std::size_t done_bytes_ = 0;
};

}  // namespace

Checkpoint::Checkpoint(std::filesystem::path directory) : directory_(std::move(directory)) {
  if (std::error_code ignored; !std::filesystem::is_directory(directory_, ignored)) {
    throw ConfigError(
        fmt::format("{} is not a checkpoint folder; download the checkpoint and give its path", directory_.string()));
  }
  const MappedFile& config = map_file(kConfigFile);
  config_ = blaming(directory_ / kConfigFile, [&] { return parse_config(config.text()); });

  if (is_there(directory_ / kWeightsFile)) {
    add_tensors_of(kWeightsFile);
  } else if (is_there(directory_ / kIndexFile)) {
    const MappedFile& index = map_file(kIndexFile);
    for (const std::string& shard : blaming(directory_ / kIndexFile, [&] { return parse_shard_index(index.text()); })) {
      add_tensors_of(shard);
    }
  } else {
    throw ConfigError(fmt::format("{} has neither {} nor {}", directory_.string(), kWeightsFile, kIndexFile));
  }

  if (std::any_of(untaken_.begin(), untaken_.end(), [](const auto& named) {
        return named.second.stored.dtype == "F16" || named.second.stored.dtype == "F32";
      })) {
    log::warn("{} holds float16 or float32 tensors, which this drafter rounds to bfloat16", directory_.string());
  }
}

const MappedFile& Checkpoint::map_file(const std::string& name) {
  const std::filesystem::path path = directory_ / name;
  if (!is_there(path)) throw ConfigError(fmt::format("{} has no {}", directory_.string(), printable(name)));
  return *(files_[name] = blaming(path, [&] { return std::make_shared<const MappedFile>(path); }));
}

void Checkpoint::add_tensors_of(const std::string& name) {
  const MappedFile& file = map_file(name);
  blaming(directory_ / name, [&] {
    for (auto& [tensor, stored] : parse_safetensors(file.bytes())) {
      if (!untaken_.emplace(tensor, Located{name, std::move(stored)}).second) {
        throw ConfigError(fmt::format("tensor {} is in another shard as well", tensor));
      }
    }
  });
}

Identity Checkpoint::identity() const {
  std::size_t total_bytes = 0;
  for (const auto& [name, file] : files_) total_bytes += file->bytes().size();
  Progress progress(total_bytes);

  Sha256 listing;
  for (const auto& [name, file] : files_) {
    Sha256 content;
    file->stream(file->bytes(), [&](Bytes piece) {
      content.add(piece);
      progress.advance(piece.size());
    });
    const std::string line = fmt::format("{} {}\n", name, to_hex(content.finish()));
    listing.add(std::as_bytes(std::span(line)));
  }
  return listing.finish();
}

Tensor Checkpoint::take(const std::string& name, const Shape& shape) {
  const auto node = untaken_.extract(name);
  if (!node) throw ConfigError(fmt::format("{}: missing tensor {}", directory_.string(), name));
  const Located& found = node.mapped();
  return blaming(directory_ / found.file, [&] {
    if (found.stored.shape != shape) {
      throw ConfigError(fmt::format("tensor {} has shape [{}], but {} calls for [{}]", name,
                                    fmt::join(found.stored.shape, ", "), kConfigFile, fmt::join(shape, ", ")));
    }
    return read_tensor(name, found.stored, files_.at(found.file));
  });
}

void Checkpoint::require_all_taken() const {
  if (untaken_.empty()) return;
  const auto& [name, found] = *untaken_.begin();
  throw ConfigError(fmt::format("{}: tensor {} has no place in the model that {} describes",
                                (directory_ / found.file).string(), printable(name), kConfigFile));
}

}  // namespace dspark::native
