#include "engine/recording/recorder.hpp"

#include "base/text.hpp"
#include "base/thread.hpp"
#include "dspark/error.hpp"

namespace dspark::engine {
namespace {

/// Each holds a file open.
constexpr std::uint32_t kMostRecordedAtOnce = 256;
/// Kept free in the ring, so that a request can always be ended.
constexpr std::size_t kRoomForEnds = kMostRecordedAtOnce * sizeof(Piece);
constexpr std::size_t kSmallestRingBytes = 1 << 20, kLargestRingBytes = 256 << 20;
constexpr Duration kWriteInterval = std::chrono::milliseconds{20};

const RecordingOptions& validated(const RecordingOptions& options) {
  if (options.share > 0 && options.share <= 1) return options;
  throw ConfigError(
      fmt::format("the share of requests to record is {}; give more than 0, and at most 1", options.share));
}

}  // namespace

Recorder::Recorder(const RecordingOptions& options, std::uint32_t max_requests)
    : options_(validated(options)),
      files_(options),
      requests_(max_requests),
      ring_bytes_(round_up(std::clamp(options.max_bytes, kSmallestRingBytes, kLargestRingBytes), page_bytes())),
      ring_(Mapping::mirrored_rings(1, ring_bytes_)) {
  require_room(ring_bytes_, "the recording's buffer");
  commit(ring_.bytes());
}

Recorder::~Recorder() { stop_.signal(); }

void Recorder::start(const Geometry& geometry) {
  window_ = geometry.window;
  row_bytes_ = geometry.row_bytes();
  files_.set_geometry(geometry);
  log::info("recording {:g} % of the requests, with their prompts, in {}, up to {}", 100 * options_.share,
            options_.folder, mib_text(options_.max_bytes));
  is_on_ = true;
  thread_ = start_thread("dspark-record", [this] { write_until_done(); });
}

void Recorder::add_request(std::uint32_t request, const NewRequest& added) {
  remove_request(request);
  if (!is_on_ || recorded_now_ == kMostRecordedAtOnce) return;
  const bool is_chosen = credit_ > 1 - options_.share / 2;
  credit_ += options_.share - (is_chosen ? 1 : 0);
  if (!is_chosen) return;
  requests_[request] = {true, std::max<std::int64_t>(0, added.prefill_tokens - window_)};
  ++recorded_now_;
  if (!added.tokens.empty()) push({request, {0, std::ssize(added.tokens)}}, added.tokens, {});
}

void Recorder::remove_request(std::uint32_t request) {
  if (!std::exchange(requests_[request].is_recorded, false)) return;
  --recorded_now_;
  store(ring_.bytes(), pushed_bytes_ % ring_bytes_, Piece{request});
  pushed_bytes_ += sizeof(Piece);
}

void Recorder::add_pass(const TargetStep& step, const Pass& pass, std::uint32_t verified, Windows& windows) {
  Request& request = requests_[pass.request];
  if (!request.is_recorded || !is_on_) return;
  if (windows.format().states != RowFormat::States::taps || pass.kept.end >= INT32_MAX)
    return remove_request(pass.request);
  add_cached_rows(pass, windows);
  const Range rows{std::clamp(request.next_row, pass.kept.begin, pass.kept.end - (pass.anchor ? 1 : 0)), pass.kept.end};
  const std::size_t first_row = pass.start + (rows.begin - pass.kept.begin);
  request.next_row = std::max(request.next_row, rows.end);
  push({pass.request, pass.kept, rows.size(), pass.anchor.value_or(kUnknownToken), verified},
       step.tokens.subspan(pass.start, pass.kept.size()),
       step.rows.subspan(first_row * row_bytes_, rows.size() * row_bytes_));
}

/// A prefix hit does not run its first tokens, so the drafter gets their rows from the row cache.
void Recorder::add_cached_rows(const Pass& pass, Windows& windows) {
  const RowFormat& format = windows.format();
  const std::int64_t first = std::max(requests_[pass.request].next_row, pass.kept.begin - window_);
  for (std::int64_t position = first; position < pass.kept.begin; ++position) {
    const Bytes row = windows.cached_row(pass.request, position);
    if (row.empty()) continue;
    const std::int32_t token = format.has_token ? format.token_of(row, 0) : kUnknownToken;
    push({pass.request, {position, position + 1}, 1}, {&token, 1}, format.states_of(row, 0));
  }
}

void Recorder::push(const Piece& piece, std::span<const std::int32_t> tokens, Bytes rows) {
  if (!requests_[piece.request].is_recorded) return;
  const std::size_t bytes = sizeof piece + tokens.size_bytes() + rows.size();
  if (pushed_bytes_ - written_bytes_ + bytes + kRoomForEnds > ring_bytes_) {
    ++overflows_;
    return remove_request(piece.request);
  }
  const MutableBytes to = ring_.bytes().subspan(pushed_bytes_ % ring_bytes_, bytes);
  store(to, 0, piece);
  copy_bytes(std::as_bytes(tokens), to.subspan(sizeof piece));
  copy_bytes(rows, to.last(rows.size()));
  pushed_bytes_ += bytes;
}

void Recorder::write_until_done() {
  try {
    bool has_room = true;
    for (bool is_stopping = false; has_room && !is_stopping;) {
      is_stopping = stop_.wait_until(Clock::now() + kWriteInterval);
      has_room = write_queued();
      if (const std::uint64_t count = overflows_.exchange(0)) {
        log_(
            "the recording's buffer of {} was full, which cut {} requests short; record a smaller share, or on a "
            "faster disk",
            mib_text(ring_bytes_), count);
      }
    }
    is_on_ = false;
    files_.finish_all();
    log::info("the recording {}, with {} new requests", has_room ? "has ended" : "is full", files_.finished_count());
  } catch (const std::exception& error) {
    is_on_ = false;
    log::error("the recording in {} has ended after {} requests: {}", options_.folder, files_.finished_count(),
               error.what());
  }
}

bool Recorder::write_queued() {
  for (const std::size_t end = pushed_bytes_; written_bytes_ < end;) {
    const Bytes queued = ring_.bytes().subspan(written_bytes_ % ring_bytes_);
    const auto piece = load<Piece>(queued);
    const Bytes tokens = queued.subspan(sizeof piece, piece.positions.size() * sizeof(std::int32_t));
    const Bytes rows = queued.subspan(sizeof piece + tokens.size(), piece.row_count * row_bytes_);
    if (piece.positions.empty()) {
      files_.finish(piece.request);
    } else if (!files_.add(piece, tokens, rows)) {
      return false;
    }
    written_bytes_ += sizeof piece + tokens.size() + rows.size();
  }
  return true;
}

}  // namespace dspark::engine
