#pragma once

#include <atomic>
#include <thread>

#include "base/log.hpp"
#include "base/memory.hpp"
#include "engine/recording/files.hpp"
#include "engine/windows.hpp"

namespace dspark::engine {

/// Records a share of the requests. The engine's thread only copies their pieces into a ring, and a thread of its own
/// writes them out. If the ring is full, the request's record ends there, so a slow disk never holds up a step.
class Recorder {
 public:
  Recorder(const RecordingOptions& options, std::uint32_t max_requests);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  /// Waits until what it has is written.
  ~Recorder();

  /// Once the spec is known. No request is recorded before.
  void start(const Geometry& geometry);
  void add_request(std::uint32_t request, const NewRequest& added);
  void remove_request(std::uint32_t request);
  /// After `windows` has stored the step.
  void add_pass(const TargetStep& step, const Pass& pass, std::uint32_t verified, Windows& windows);

 private:
  struct Request {
    bool is_recorded = false;
    /// From the start of the drafter's first window, the first position whose row has not been recorded.
    std::int64_t next_row = 0;
  };

  void add_cached_rows(const Pass& pass, Windows& windows);
  void push(const Piece& piece, std::span<const std::int32_t> tokens, Bytes rows);
  void write_until_done();
  /// False once the recording is full.
  bool write_queued();

  RecordingOptions options_;
  RecordingFiles files_;
  std::vector<Request> requests_;
  std::uint32_t recorded_now_ = 0;
  /// A request is recorded when this reaches 1.
  double credit_ = 1;
  std::int64_t window_ = 0;
  std::size_t row_bytes_ = 0;

  /// It holds pieces, each followed by its tokens and rows. One without positions ends its request.
  std::size_t ring_bytes_;
  Mapping ring_;
  std::atomic<std::size_t> pushed_bytes_{0};
  std::atomic<std::size_t> written_bytes_{0};
  std::atomic<std::uint64_t> overflows_{0};
  std::atomic<bool> is_on_{false};
  log::Limited log_{log::Level::warn};
  Event stop_;
  std::jthread thread_;
};

}  // namespace dspark::engine
