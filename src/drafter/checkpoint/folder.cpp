#include "drafter/checkpoint/folder.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <ranges>
#include <set>

#include "base/text.hpp"
#include "drafter/checkpoint/json.hpp"

namespace dspark::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWeightsFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";
/// Of a drafter, all of whose shards are opened. A target may have more.
constexpr std::size_t kMaxShards = 512;
constexpr const char* kPickleFile = "pytorch_model.bin";
/// With weights_only, PyTorch runs none of a pickle's code. The copies are for tensors that share memory.
constexpr const char* kConvertPickle =
    "python -c \"import torch, safetensors.torch as s; s.save_file({k: v.contiguous().clone() for k, v in "
    "torch.load('pytorch_model.bin', map_location='cpu', weights_only=True).items()}, 'model.safetensors')\"";

/// A broken link counts, and so does whatever cannot be looked at. Opening them says why.
bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::symlink_status(path, ignored).type() != fs::file_type::not_found;
}

/// A shell leaves the ~ in `dspark:~/drafter` as it is.
std::string with_home(const std::string& source) {
  const char* home = ::secure_getenv("HOME");
  return home != nullptr && (source == "~" || source.starts_with("~/")) ? home + source.substr(1) : source;
}

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator next(folder, error), end; !error && next != end; next.increment(error)) {
    entries.push_back(next->path());
  }
  std::ranges::sort(entries);
  return entries;
}

/// What the folder's contents suggest, to follow the complaint that it lacks `file`.
std::string advice(const fs::path& folder, const std::string& file) {
  if (file == kConfigFile) {
    for (const fs::path& parent : {folder / "snapshots", folder}) {
      for (const fs::path& inner : entries_of(parent)) {
        if (std::error_code ignored; fs::exists(inner / file, ignored))
          return "; give " + (parent / printable(inner.filename().string())).string();
      }
    }
  }
  if (file == kWeightsFile && is_there(folder / kPickleFile)) {
    return fmt::format("; {} is a pickle, which is never loaded, so convert it by running this in that folder: {}",
                       kPickleFile, kConvertPickle);
  }
  for (const fs::path& entry : entries_of(folder)) {
    const std::string name = printable(entry.filename().string());
    if (name.ends_with(".gguf")) return fmt::format("; {} is in GGUF, so fetch the safetensors original", name);
    if (file != kWeightsFile) continue;
    if (name.starts_with("model-") && name.ends_with(".safetensors")) return fmt::format("; fetch {} too", kIndexFile);
    if (name.ends_with(".safetensors")) return fmt::format("; rename {} if it holds the weights", name);
    if (name.ends_with(".bin") || name.ends_with(".pt") || name.ends_with(".pth")) {
      return fmt::format("; {} is a pickle, which is never loaded, so convert it to safetensors", name);
    }
  }
  return "; fetch it too";
}

}  // namespace

bool is_hub_id(std::string_view source) {
  const auto is_name = [](std::string_view part) {
    const auto is_word = [](unsigned char each) { return std::isalnum(each) != 0 || each == '_'; };
    return !part.empty() && is_word(static_cast<unsigned char>(part.front())) &&
           std::ranges::all_of(part, [&](unsigned char each) { return is_word(each) || each == '.' || each == '-'; });
  };
  const auto [owner, name] = split_once(source, '/');
  return is_name(owner) && is_name(name);
}

Folder::Folder(const std::string& source, Download download) : name_(with_home(source)) {
  if (!is_there(name_)) {
    if (!is_hub_id(name_)) {
      throw ConfigError(
          fmt::format("{} is neither a checkpoint folder nor a Hugging Face id such as OWNER/NAME", name_));
    }
    download_ = std::move(download);
  } else if (std::error_code ignored; fs::is_regular_file(name_, ignored)) {
    throw ConfigError(
        fmt::format("{} is a file; give its folder, {}", name_, fs::absolute(name_, ignored).parent_path().string()));
  }
  const std::optional<fs::path> config = find(kConfigFile, /*required=*/true);
  if (!config) refuse_without(kConfigFile);
  // The hub's cache names the folder after the commit.
  if (download_) commit_ = config->parent_path().filename().string();
  files_[kConfigFile] = std::make_shared<const File>(*config);
}

std::optional<fs::path> Folder::find(const std::string& file, bool required) const {
  if (download_) return download_({name_, commit_, file, required});
  const fs::path path = fs::path(name_) / file;
  return is_there(path) ? std::optional(path) : std::nullopt;
}

void Folder::refuse_without(const std::string& file) const {
  if (download_ && file == kWeightsFile) {
    throw ConfigError(
        fmt::format("{0} has no {1}; if it has a {2}, fetch it with `hf download {0} --local-dir drafter`, "
                    "run this in that folder, and serve the folder: {3}",
                    name_, file, kPickleFile, kConvertPickle));
  }
  throw ConfigError(fmt::format("{} has no {}{}", name_, printable(file), download_ ? "" : advice(name_, file)));
}

const File& Folder::open(const std::string& file) {
  if (!files_.contains(file)) {
    const std::optional<fs::path> path = find(file, /*required=*/true);
    if (!path) refuse_without(file);
    files_[file] = std::make_shared<const File>(*path);
  }
  return *files_.at(file);
}

const TensorTable& Folder::tensors_in(const std::string& shard) {
  if (!tables_.contains(shard)) {
    const File& file = open(shard);
    std::vector<std::byte> start(std::min<std::uint64_t>(file.size(), kHeaderOffset));
    file.read(0, start);
    start.resize(file.blaming([&] { return data_offset(start, file.size()); }));
    file.read(0, start);
    tables_.emplace(shard, file.blaming([&] { return parse_safetensors(start, file.size()); }));
  }
  return tables_.at(shard);
}

const std::map<std::string, std::string>& Folder::shard_of_tensor() {
  if (!shard_of_tensor_.empty()) return shard_of_tensor_;
  if (!has(kWeightsFile) && has(kIndexFile)) {
    const File& index = open(kIndexFile);
    const std::string text = index.text(kMaxJsonBytes);
    shard_of_tensor_ = index.blaming([&] { return parse_shard_index(text); });
  } else {
    for (const auto& [tensor, stored] : tensors_in(kWeightsFile)) shard_of_tensor_[tensor] = kWeightsFile;
  }
  return shard_of_tensor_;
}

std::vector<std::string> Folder::tensor_names() {
  std::vector<std::string> names;
  for (const auto& [tensor, shard] : shard_of_tensor()) names.push_back(tensor);
  return names;
}

Located Folder::tensor(const std::string& name) {
  const std::string& shard = shard_of_tensor().at(name);
  const TensorTable& table = tensors_in(shard);
  if (!table.contains(name)) open(shard).refuse(fmt::format("it lacks tensor {}, which the index puts there", name));
  return {files_.at(shard), table.at(name)};
}

std::map<std::string, Located> Folder::all_tensors() {
  std::set<std::string> shards;
  for (const auto& [tensor, shard] : shard_of_tensor()) shards.insert(shard);
  if (shards.size() > kMaxShards) {
    open(kIndexFile).refuse(fmt::format("it names over {} shards; save the drafter in fewer", kMaxShards));
  }
  for (const std::string& shard : shards) tensors_in(shard);
  std::map<std::string, Located> all;
  for (const auto& [shard, table] : tables_) {
    for (const auto& [tensor, stored] : table) {
      if (!all.emplace(tensor, Located{files_.at(shard), stored}).second) {
        open(shard).refuse(fmt::format("tensor {} is in another shard as well", tensor));
      }
    }
  }
  return all;
}

}  // namespace dspark::checkpoint
