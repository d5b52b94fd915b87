#pragma once

#include <filesystem>
#include <map>

#include "base/bytes.hpp"
#include "base/fd.hpp"
#include "dspark/engine_core.hpp"
#include "engine/recording/format.hpp"

namespace dspark::engine {

/// Some of a request's positions, which follow each other.
struct Piece {
  std::uint32_t request = 0;
  Range positions = {};
  /// How many of them, at the end, come with their rows.
  std::uint32_t row_count = 0;
  /// The token after them, if the target has chosen it, and how many drafts it verified on the way.
  std::int32_t anchor = kUnknownToken;
  std::uint32_t verified = 0;
};

/// Writes a recording. A file gets its suffix only once it is whole. Trouble with the disk throws std::system_error.
class RecordingFiles {
 public:
  /// Throws ConfigError unless files can be made in the folder.
  explicit RecordingFiles(const RecordingOptions& options);
  RecordingFiles(const RecordingFiles&) = delete;
  RecordingFiles& operator=(const RecordingFiles&) = delete;
  /// Removes the files that are not whole.
  ~RecordingFiles();

  /// Before the first piece.
  void set_geometry(const Geometry& geometry) { geometry_ = geometry; }
  /// False if the recording has no room for it.
  [[nodiscard]] bool add(const Piece& piece, Bytes tokens, Bytes rows);
  /// Keeps the request's file if it has a round. Its number is then free for another request.
  void finish(std::uint32_t request);
  void finish_all();
  [[nodiscard]] std::size_t finished_count() const { return finished_count_; }

 private:
  struct Open {
    std::filesystem::path path;
    Fd fd;
    /// What it counts for in `used_bytes_`.
    std::size_t bytes = 0;
    std::vector<std::int32_t> tokens = {};
    Range rows = {};
    std::vector<RecordedRound> rounds = {};
    bool is_answering = false;
    /// Some steps of its answer are missing, so the record ends there.
    bool has_gap = false;
  };

  [[nodiscard]] Open make_file() const;
  void complete(const Open& file) const;

  RecordingOptions options_;
  Geometry geometry_;
  std::map<std::uint32_t, Open> open_;
  std::size_t used_bytes_ = 0;
  std::size_t finished_count_ = 0;
};

}  // namespace dspark::engine
