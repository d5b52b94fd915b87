// A recording is a folder with a safetensors file for each request. Its tensors are:
//
//   tokens  I32 [T]                the text from position 0 on, with -1 for a token that the engine did not tell
//   rows    BF16 [R, taps, hidden] of the last R positions before the last token, which has no row
//   taps    I32 [taps]
//   rounds  I32 [N, 3]             a `RecordedRound` for each step that decoded
#pragma once

#include <cstdint>
#include <string_view>

namespace dspark::engine {

/// The key in a file's metadata whose value is the version.
inline constexpr const char* kRecordingKey = "dsparkd_recording";
inline constexpr std::string_view kRecordingVersion = "1";
inline constexpr std::string_view kRecordingSuffix = ".safetensors";
inline constexpr std::int32_t kUnknownToken = -1;

struct RecordedRound {
  std::int32_t anchor_pos = 0;
  std::int32_t verified = 0;
  std::int32_t accepted = 0;
};

}  // namespace dspark::engine
