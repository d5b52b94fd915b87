// Reads what an engine has recorded. engine/recording/format.hpp has the format.
#pragma once

#include <filesystem>
#include <functional>
#include <vector>

#include "base/bytes.hpp"
#include "dspark/drafter.hpp"
#include "engine/recording/format.hpp"

namespace dspark::tools {

/// All of a request but its rows, which stay in the file.
struct RecordedRequest {
  std::vector<std::int32_t> tokens;
  std::vector<std::int32_t> taps;
  std::size_t hidden = 0;
  /// At least one, in order. Each one's anchor has a row before it, and its accepted drafts are among the tokens.
  std::vector<engine::RecordedRound> rounds;
  /// The positions that have rows, and where those lie in the file.
  Range rows;
  std::uint64_t rows_offset = 0;
  std::filesystem::path path;

  [[nodiscard]] std::size_t tap_bytes() const { return 2 * hidden; }
  [[nodiscard]] std::size_t row_bytes() const { return taps.size() * tap_bytes(); }
};

/// Believes nothing, and reads only within the file. Throws ConfigError.
RecordedRequest parse_recorded_request(std::uint64_t file_bytes,
                                       const std::function<void(std::uint64_t offset, MutableBytes to)>& read);

struct Recording {
  std::vector<RecordedRequest> requests;
  /// Files that are cut off or damaged, or of another version. Each gets a warning.
  std::size_t skipped_files = 0;
};

/// Of a folder, or of one of its files. Throws ConfigError unless it has a request.
Recording read_recording(const std::filesystem::path& path);

}  // namespace dspark::tools
