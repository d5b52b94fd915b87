#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "drafter/checkpoint/file.hpp"
#include "drafter/checkpoint/safetensors.hpp"

namespace dspark::checkpoint {

inline constexpr const char* kConfigFile = "config.json";
/// A config takes a few KiB, or a few MiB if it lists how each tensor is quantised.
inline constexpr std::size_t kMaxConfigBytes = 16 << 20;

struct HubFile {
  std::string repository;
  /// Empty for the newest.
  std::string commit;
  std::string name;
  /// An optional file counts as absent if the hub is offline and its cache does not know.
  bool required = true;
};

/// Gives the file's place in the hub's cache, or nothing if the repository lacks it. Throws ConfigError.
using Download = std::function<std::optional<std::filesystem::path>(const HubFile&)>;

bool is_hub_id(std::string_view source);

/// A tensor and the file that holds it.
struct Located {
  std::shared_ptr<const File> file;
  StoredTensor stored;
};

/// A model's files, on disk or on the hub. A file is opened, and downloaded, only when it is first needed.
class Folder {
 public:
  /// Opens the config. Throws ConfigError, here and below.
  Folder(const std::string& source, Download download);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] bool is_on_hub() const { return !commit_.empty(); }
  [[nodiscard]] const File& config() const { return *files_.at(kConfigFile); }
  [[nodiscard]] bool has(const std::string& file) const { return find(file, /*required=*/false).has_value(); }

  /// Opens no shard.
  std::vector<std::string> tensor_names();
  /// Opens one shard.
  Located tensor(const std::string& name);
  /// Opens every shard.
  std::map<std::string, Located> all_tensors();

  /// Those that have been opened, in the order of their names.
  [[nodiscard]] const std::map<std::string, std::shared_ptr<const File>>& files() const { return files_; }

 private:
  [[nodiscard]] std::optional<std::filesystem::path> find(const std::string& file, bool required) const;
  const File& open(const std::string& file);
  const std::map<std::string, std::string>& shard_of_tensor();
  const TensorTable& tensors_in(const std::string& shard);
  [[noreturn]] void refuse_without(const std::string& file) const;

  std::string name_;
  Download download_;
  /// The hub commit that the config came from. All other files come from it too.
  std::string commit_;
  std::map<std::string, std::shared_ptr<const File>> files_;
  std::map<std::string, std::string> shard_of_tensor_;
  std::map<std::string, TensorTable> tables_;
};

}  // namespace dspark::checkpoint
