// The bytes of dspark-v1, as docs/protocol.md lays them out.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "base/bytes.hpp"
#include "dspark/spec.hpp"
#include "dspark/status.hpp"

namespace dspark::protocol {

inline constexpr std::string_view kServiceName = "dspark-v1";
inline constexpr std::array<char, 4> kMagic = {'D', 'S', 'P', '1'};
inline constexpr std::uint16_t kVersion = 1;
/// Every worker takes requests and replies of these sizes.
inline constexpr std::uint32_t kUsualRequestBytes = 16 << 20, kUsualReplyBytes = 64 << 10;
/// Keeps every length in a u32, and below "OFL1" read as a length, which is how one port tells its framings apart.
inline constexpr std::size_t kMaxStepBytes = std::size_t{768} << 20;

enum class Op : std::uint16_t {
  none,
  hello,
  step,
  reset,
  stats,
  ping,
  /// Extensions, numbered far from the ops that PLI Labs may add.
  spec = 0x100,
  projection,
  goodbye
};

struct Header {
  std::array<char, 4> magic = kMagic;
  std::uint16_t version = kVersion;
  Op op = Op::none;
  std::uint64_t seq = 0;
  std::uint32_t session = 0;
  std::uint32_t body_bytes = 0;
  FrameStatus status = FrameStatus::ok;
  std::uint32_t flags = 0;
};
static_assert(sizeof(Header) == 32);

/// The header at the start of `prefix`, if it is a valid one for a message of `message_bytes`.
inline std::optional<Header> parse_header(Bytes prefix, std::size_t message_bytes) {
  if (prefix.size() < sizeof(Header)) return {};
  const auto header = load<Header>(prefix);
  const bool valid =
      header.magic == kMagic && header.version == kVersion && sizeof(Header) + header.body_bytes == message_bytes;
  return valid ? std::optional(header) : std::nullopt;
}

struct Message {
  Header header;
  Bytes body;
};

/// Nothing if the header is not valid.
inline std::optional<Message> parse_message(Bytes bytes) {
  const auto header = parse_header(bytes, bytes.size());
  return header ? std::optional(Message{*header, bytes.subspan(sizeof(Header))}) : std::nullopt;
}

/// Puts the header in front of a reply's body, and gives the size of the whole.
inline std::size_t seal_reply(const Header& request, FrameStatus status, std::size_t body_bytes, MutableBytes reply) {
  store(reply, 0,
        Header{.op = request.op,
               .seq = request.seq,
               .session = request.session,
               .body_bytes = static_cast<std::uint32_t>(body_bytes),
               .status = status});
  return sizeof(Header) + body_bytes;
}

inline constexpr std::uint32_t kPayloadBf16Taps = 1, kPayloadProjected = 2;
/// Added to either.
inline constexpr std::uint32_t kPayloadHasToken = 0x100;

/// What a HELLO may ask for beyond the deployed protocol.
inline constexpr std::uint32_t kManySlots = 1, kReleases = 2, kKeptWindows = 4;
/// The HELLO is refused if it would take the session of an engine that is still there.
inline constexpr std::uint32_t kPolite = 8;
/// The client has no other worker to go to, so this one does not send it away when it drains.
inline constexpr std::uint32_t kStays = 16;
/// The client may end its session with GOODBYE.
inline constexpr std::uint32_t kGoodbye = 32;
/// A sampled draft depends on the seed and the position alone.
inline constexpr std::uint32_t kSeededDraws = 64;
/// A STEP carries its deadline, only its bytes are limited, and the worker may defer its entries.
inline constexpr std::uint32_t kDeadlines = 128;
inline constexpr std::uint32_t kUsualExtensions =
    kManySlots | kReleases | kKeptWindows | kGoodbye | kSeededDraws | kDeadlines;
inline constexpr std::uint32_t kAllExtensions = kUsualExtensions | kPolite | kStays;

/// Whether a client with these extensions moves to another worker when this one drains.
constexpr bool is_pooled(std::uint32_t extensions) { return (extensions & (kPolite | kStays)) == kPolite; }

/// A flag in the header of a STEP's reply to a pooled client.
inline constexpr std::uint32_t kDraining = 1;

struct Hello {
  std::uint32_t lowest_protocol = kVersion;
  std::uint32_t highest_protocol = kVersion;
  std::uint32_t num_spec = 0;
  std::uint32_t window = 0;
  std::uint32_t hidden = 0;
  std::uint32_t tap_count = 0;
  /// Any further taps follow the struct.
  std::array<std::int32_t, 4> taps{};
  std::uint32_t payload_kind = kPayloadBf16Taps;
  std::uint32_t row_bytes = 0;
  std::uint32_t noise_token = 0;
  std::uint32_t vocab_size = 0;
  std::uint32_t max_model_len = 0;
  std::uint32_t max_slots = 0;
  std::uint32_t max_rows = 0;
  std::uint32_t sample_mode = 0;
  std::uint32_t tensor_parallel_size = 1;
  std::uint32_t extensions = 0;
  Identity identity{};
  Identity markov_identity{};
  std::array<char, 48> name{};
};
static_assert(sizeof(Hello) == 192);

inline constexpr std::uint32_t kCanBf16Taps = 1, kCanProjected = 2, kCanMargins = 4, kCanSample = 8;

struct HelloReply {
  std::uint32_t protocol = kVersion;
  std::uint32_t max_slots = 0;
  std::uint32_t max_rows = 0;
  std::uint32_t capabilities = 0;
  std::uint32_t window = 0;
  std::uint32_t num_spec = 0;
  Identity identity{};
  Identity markov_identity{};
  std::array<char, 40> name{};
};
static_assert(sizeof(HelloReply) == 128);

/// Follows the HelloReply if the HELLO was accepted and asked for an extension that the worker has.
struct ExtensionsReply {
  std::uint32_t granted = 0;
  /// 1 if this HELLO left every slot as it was.
  std::uint32_t windows_kept = 0;
};
static_assert(sizeof(ExtensionsReply) == 8);

/// The body of a PROJECTION: which bytes of the packed projection are wanted.
struct ProjectionRequest {
  std::uint64_t offset = 0;
  std::uint64_t max_bytes = 0;
};

/// Starts its reply, and tells one projection from another. The bytes follow.
struct ProjectionHead {
  Identity identity{};
  /// The CRC-32 of all of it.
  std::uint32_t checksum = 0;
  std::uint32_t reserved = 0;

  bool operator==(const ProjectionHead&) const = default;
};
static_assert(sizeof(ProjectionHead) == 40);

/// Flags of a STEP and of its reply.
inline constexpr std::uint16_t kMargins = 1, kSampled = 2;
/// In a session with `kReleases`: a SlotSet follows the STEP's entries and records.
inline constexpr std::uint16_t kHasReleases = 0x100;
inline constexpr std::size_t kRowAlignment = 64;

struct StepHead {
  std::uint64_t step_id = 0;
  std::uint16_t entry_count = 0;
  std::uint16_t flags = 0;
  std::uint32_t row_count = 0;
  std::uint32_t row_bytes = 0;
  std::uint32_t rows_offset = 0;
  // The rest is read only with `kDeadlines`.
  /// On the client's clock, wrapping around.
  std::uint32_t sent_us = 0;
  /// How long after that the reply must leave.
  std::uint16_t deadline_ms = 0;
  /// The deadline of the engine's decode rounds, which tells how long a batch may keep it waiting.
  std::uint16_t decode_deadline_ms = 0;
};
static_assert(sizeof(StepHead) == 32);

inline constexpr std::uint8_t kNewGeneration = 1, kNeedDraft = 2, kResync = 4;
/// With `kDeadlines`: the reply waits for this entry even if it brings a prompt.
inline constexpr std::uint8_t kAwaited = 8;

struct StepEntry {
  std::uint8_t slot = 0;
  std::uint8_t flags = 0;
  std::uint8_t verified = 0;
  /// 0, or more than N, means N.
  std::uint8_t n_out = 0;
  std::uint32_t generation = 0;
  std::int64_t first_pos = 0;
  std::uint32_t row_count = 0;
  std::int32_t anchor_token = 0;
  std::int64_t anchor_pos = 0;

  [[nodiscard]] constexpr std::uint32_t drafts_wanted(std::uint32_t num_spec) const {
    if ((flags & kNeedDraft) == 0) return 0;
    return n_out == 0 || n_out > num_spec ? num_spec : n_out;
  }
};
static_assert(sizeof(StepEntry) == 32);

struct SampleRecord {
  std::int64_t seed = 0;
  std::uint32_t mask = 0;
  std::uint32_t ignored = 0;
};
static_assert(sizeof(SampleRecord) == 16);

struct StepReplyHead {
  std::uint64_t step_id = 0;
  std::uint16_t entry_count = 0;
  std::uint16_t num_spec = 0;
  std::uint32_t flags = 0;
  std::uint32_t work_us = 0;
  std::uint32_t total_us = 0;
  std::uint64_t reserved = 0;
};
static_assert(sizeof(StepReplyHead) == 32);

struct EntryReply {
  EntryStatus status = EntryStatus::ok;
  /// Of a deferred entry: how many of its rows the worker has taken.
  std::uint16_t window_rows = 0;
  std::uint32_t generation = 0;
};
static_assert(sizeof(EntryReply) == 8);

struct TrailerHead {
  std::array<char, 4> magic = {'P', 'P', '3', 'Q'};
  std::uint32_t version = 1;
  std::uint32_t entry_count = 0;
  std::uint32_t num_spec = 0;

  bool operator==(const TrailerHead&) const = default;
};
static_assert(sizeof(TrailerHead) == 16);

}  // namespace dspark::protocol
