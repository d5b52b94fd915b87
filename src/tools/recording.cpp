#include "tools/recording.hpp"

#include "base/log.hpp"
#include "drafter/checkpoint/file.hpp"
#include "drafter/checkpoint/json.hpp"
#include "drafter/checkpoint/safetensors.hpp"

namespace dspark::tools {
namespace {

using checkpoint::StoredTensor;

void require_version(Bytes start) {
  const std::string_view text(reinterpret_cast<const char*>(start.data()), start.size());
  const checkpoint::Json header = checkpoint::parse_object(text.substr(checkpoint::kHeaderOffset), "its header");
  const std::string version =
      checkpoint::text_of(checkpoint::member(checkpoint::member(header, "__metadata__"), engine::kRecordingKey));
  if (version.empty()) throw ConfigError("it is not part of a recording");
  if (version != engine::kRecordingVersion) {
    throw ConfigError(fmt::format("its format has version {}, and this dsparkd reads {}; use the release that made it",
                                  version, engine::kRecordingVersion));
  }
}

const StoredTensor& tensor_of(const checkpoint::TensorTable& tensors, std::string_view name, std::string_view dtype,
                              std::size_t rank) {
  const auto found = tensors.find(name);
  if (found != tensors.end() && found->second.dtype == dtype && found->second.shape.size() == rank)
    return found->second;
  throw ConfigError(fmt::format("it has no {} tensor '{}' with {} dimensions", dtype, name, rank));
}

void check_rounds(const RecordedRequest& request) {
  if (request.rounds.empty()) throw ConfigError("it has no rounds");
  std::int64_t earliest = request.rows.begin + 1;
  for (const auto& [anchor_pos, verified, accepted] : request.rounds) {
    const std::int64_t next = std::int64_t{anchor_pos} + accepted + 1;
    if (anchor_pos < earliest || accepted < 0 || accepted > verified || verified > UINT8_MAX ||
        next > request.rows.end) {
      throw ConfigError(fmt::format("its round at position {} does not fit its tokens and rows", anchor_pos));
    }
    earliest = next;
  }
}

std::vector<std::filesystem::path> files_of(const std::filesystem::path& path) {
  if (!std::filesystem::is_directory(path)) return {path};
  std::vector<std::filesystem::path> files;
  for (const std::filesystem::directory_entry& entry : std::filesystem::directory_iterator(path)) {
    if (entry.path().extension() == engine::kRecordingSuffix) files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

}  // namespace

RecordedRequest parse_recorded_request(std::uint64_t file_bytes,
                                       const std::function<void(std::uint64_t offset, MutableBytes to)>& read) {
  std::vector<std::byte> start(std::min<std::uint64_t>(file_bytes, checkpoint::kHeaderOffset));
  read(0, start);
  start.resize(checkpoint::data_offset(start, file_bytes));
  read(0, start);
  require_version(start);
  const checkpoint::TensorTable tensors = checkpoint::parse_safetensors(start, file_bytes);
  const StoredTensor& rows = tensor_of(tensors, "rows", "BF16", 3);
  const StoredTensor& tokens = tensor_of(tensors, "tokens", "I32", 1);
  const StoredTensor& taps = tensor_of(tensors, "taps", "I32", 1);
  const StoredTensor& rounds = tensor_of(tensors, "rounds", "I32", 2);
  if (tokens.shape[0] > INT32_MAX || rows.shape[0] >= tokens.shape[0] || rows.shape[1] != taps.shape[0] ||
      rounds.shape[1] != 3) {
    throw ConfigError("the shapes of its tensors do not fit each other");
  }

  RecordedRequest request{.hidden = rows.shape[2], .rows_offset = rows.offset};
  const auto read_values = [&](const StoredTensor& tensor, auto& values) {
    values.resize(tensor.shape[0]);
    read(tensor.offset, std::as_writable_bytes(std::span(values)));
  };
  read_values(tokens, request.tokens);
  read_values(taps, request.taps);
  read_values(rounds, request.rounds);
  const std::int64_t end = std::ssize(request.tokens) - 1;
  request.rows = {end - static_cast<std::int64_t>(rows.shape[0]), end};
  check_rounds(request);
  return request;
}

Recording read_recording(const std::filesystem::path& path) {
  Recording recording;
  log::Limited warn(log::Level::warn);
  for (const std::filesystem::path& each : files_of(path)) {
    try {
      const checkpoint::File file(each);
      const auto read = [&](std::uint64_t offset, MutableBytes to) { file.read(offset, to); };
      recording.requests.push_back(file.blaming([&] { return parse_recorded_request(file.size(), read); }));
      recording.requests.back().path = each;
    } catch (const ConfigError& error) {
      if (each == path) throw;
      warn("skipping {}", error.what());
      ++recording.skipped_files;
    }
  }
  if (!recording.requests.empty()) return recording;
  throw ConfigError(fmt::format(
      "{} has no recorded request; give the folder of an engine's option `record`, once a request has ended",
      path.string()));
}

}  // namespace dspark::tools
