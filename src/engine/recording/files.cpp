#include "engine/recording/files.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include "dspark/error.hpp"

namespace dspark::engine {
namespace {

namespace fs = std::filesystem;

/// Rows are written as they come, so the header has a fixed size. The format lets spaces pad it.
constexpr std::size_t kHeaderBytes = 512;
constexpr std::string_view kPartialSuffix = ".partial";

[[noreturn]] void throw_errno(const char* what) { throw std::system_error(errno, std::generic_category(), what); }

/// Gives the offset after them.
std::size_t write_at(const Fd& file, std::size_t offset, Bytes bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::pwrite(file.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0) throw_errno("cannot write");
    offset += count;
    bytes = bytes.subspan(count);
  }
  return offset;
}

}  // namespace

RecordingFiles::RecordingFiles(const RecordingOptions& options) : options_(options) {
  try {
    options_.folder = fs::absolute(options.folder);
    if (fs::create_directories(options_.folder)) fs::permissions(options_.folder, fs::perms::owner_all);
    fs::remove(make_file().path);
    for (const fs::directory_entry& entry : fs::directory_iterator(options_.folder)) {
      std::error_code is_no_file;
      if (const std::uintmax_t bytes = entry.file_size(is_no_file); !is_no_file) used_bytes_ += bytes;
    }
  } catch (const std::system_error& error) {
    throw ConfigError(fmt::format("cannot record in '{}': {}; name a folder that the engine may write to",
                                  options.folder, error.code().message()));
  }
}

RecordingFiles::~RecordingFiles() {
  for (const auto& [request, file] : open_) ::unlink(file.path.c_str());
}

/// With mode 0600, and a name that sorts by time.
RecordingFiles::Open RecordingFiles::make_file() const {
  const std::int64_t now_us = std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds{1};
  std::string path = fmt::format("{}/{}-XXXXXX{}", options_.folder, now_us, kPartialSuffix);
  Fd file = checked_fd(::mkostemps(path.data(), kPartialSuffix.size(), O_CLOEXEC), "cannot make a file");
  return {path, std::move(file)};
}

bool RecordingFiles::add(const Piece& piece, Bytes tokens, Bytes rows) {
  if (!open_.contains(piece.request)) open_.emplace(piece.request, make_file());
  Open& file = open_.at(piece.request);
  const Range added{piece.positions.end - piece.row_count, piece.positions.end};
  const bool has_anchor = piece.anchor != kUnknownToken;
  file.has_gap |= file.is_answering && (added.begin != file.rows.end || !has_anchor);
  if (file.has_gap) return true;

  // Before the answer, a gap drops the rows before it, as it does in a window.
  const Range all_rows =
      added.empty() ? file.rows : Range{added.begin == file.rows.end ? file.rows.begin : added.begin, added.end};
  const std::size_t token_count = std::max<std::size_t>(file.tokens.size(), piece.positions.end + 1);
  const std::size_t bytes = kHeaderBytes + all_rows.size() * geometry_.row_bytes() +
                            (token_count + geometry_.taps.size()) * sizeof(std::int32_t) +
                            (file.rounds.size() + 1) * sizeof(RecordedRound);
  if (used_bytes_ - file.bytes + bytes > options_.max_bytes) return false;
  used_bytes_ += bytes - std::exchange(file.bytes, bytes);

  write_at(file.fd, kHeaderBytes + (added.begin - all_rows.begin) * geometry_.row_bytes(), rows);
  file.rows = all_rows;
  file.tokens.resize(token_count, kUnknownToken);
  for (std::size_t i = 0; i < piece.positions.size(); ++i) {
    const auto token = load<std::int32_t>(tokens, i * sizeof(std::int32_t));
    if (token != kUnknownToken) file.tokens[piece.positions.begin + i] = token;
  }
  if (has_anchor) file.tokens[piece.positions.end] = piece.anchor;
  if (file.is_answering) {
    file.rounds.push_back({static_cast<std::int32_t>(piece.positions.begin), static_cast<std::int32_t>(piece.verified),
                           static_cast<std::int32_t>(std::min(piece.positions.size() - 1, piece.verified))});
  }
  file.is_answering |= has_anchor;
  return true;
}

void RecordingFiles::finish(std::uint32_t request) {
  const auto found = open_.find(request);
  if (found == open_.end()) return;
  const Open& file = found->second;
  if (file.rounds.empty()) {
    fs::remove(file.path);
    used_bytes_ -= file.bytes;
  } else {
    complete(file);
    ++finished_count_;
  }
  open_.erase(found);
}

void RecordingFiles::finish_all() {
  while (!open_.empty()) finish(open_.begin()->first);
}

void RecordingFiles::complete(const Open& file) const {
  std::size_t end = file.rows.size() * geometry_.row_bytes();
  std::string header = fmt::format(
      R"({{"__metadata__":{{"{}":"{}"}},"rows":{{"dtype":"BF16","shape":[{},{},{}],"data_offsets":[0,{}]}})",
      kRecordingKey, kRecordingVersion, file.rows.size(), geometry_.taps.size(), geometry_.hidden, end);
  const auto add_tensor = [&](std::string_view name, auto values, std::string_view columns) {
    const std::size_t begin =
        std::exchange(end, write_at(file.fd, kHeaderBytes + end, std::as_bytes(values)) - kHeaderBytes);
    header += fmt::format(R"(,"{}":{{"dtype":"I32","shape":[{}{}],"data_offsets":[{},{}]}})", name, values.size(),
                          columns, begin, end);
  };
  add_tensor("tokens", std::span(file.tokens).first(file.rows.end + 1), "");
  add_tensor("taps", std::span(geometry_.taps), "");
  add_tensor("rounds", std::span(file.rounds), ",3");
  header += '}';
  header.resize(kHeaderBytes - sizeof(std::uint64_t), ' ');
  write_at(file.fd, write_at(file.fd, 0, bytes_of(std::uint64_t{header.size()})), std::as_bytes(std::span(header)));
  fs::resize_file(file.path, kHeaderBytes + end);
  fs::rename(file.path, fs::path(file.path).replace_extension(kRecordingSuffix));
}

}  // namespace dspark::engine
