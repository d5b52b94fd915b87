#include "client/connector.hpp"

#include <fmt/format.h>

#include "protocol/spec_fields.hpp"
#include "protocol/step.hpp"

namespace dspark::client {
namespace {

/// In a pool, for the worker that was in use. One that has vanished must not keep the client from the others.
constexpr Duration kReturnTimeout = std::chrono::milliseconds{150};
constexpr Duration kFirstBackoff = std::chrono::milliseconds{50}, kLastBackoff = std::chrono::seconds{2};

/// What no retry can change, short of a change to the worker.
struct Mismatch : std::runtime_error {
  using std::runtime_error::runtime_error;
};

std::uint32_t extensions_for(const ClientOptions& options) {
  if (options.pool) return protocol::kUsualExtensions | protocol::kPolite;
  return protocol::kUsualExtensions | protocol::kStays | (options.take_over ? 0 : protocol::kPolite);
}

/// The client's own spec, with the sizes that its user left open cut down to this worker's.
Spec fitted(const ClientOptions& options, const protocol::Offer& offer) {
  Spec spec = options.spec;
  const Geometry theirs = offer.spec_for_one_engine().geometry;
  Geometry& ours = spec.geometry;
  ours.max_rows = std::min(ours.max_rows, theirs.max_rows);
  if (!options.ask_for_spec) return spec;
  if (!options.ask_for_spec->max_slots) ours.max_slots = std::min(ours.max_slots, theirs.max_slots);
  if (!options.ask_for_spec->window) ours.window = std::min(ours.window, theirs.window);
  return spec;
}

/// The largest messages that a session with this worker has use for.
MessageLimits limits_for(const Geometry& geometry, const std::optional<protocol::Offer>& offer) {
  const std::size_t all_windows_bytes =
      protocol::max_step_prefix_bytes(geometry.max_slots) +
      std::size_t{geometry.max_slots} * geometry.window * RowFormat::of(geometry).row_bytes();
  const MessageLimits own{protocol::request_limit_bytes(geometry), protocol::reply_limit_bytes(geometry)};
  if (!offer) return own;
  const Geometry& theirs = offer->spec.geometry;
  const std::size_t wanted_bytes = std::max<std::size_t>(own.request_bytes, all_windows_bytes);
  const std::uint32_t offered_bytes = std::max(offer->request_bytes, protocol::request_limit_bytes(theirs));
  return {static_cast<std::uint32_t>(std::min<std::size_t>(
              {wanted_bytes, offered_bytes, protocol::kMaxStepBytes + protocol::kUsualReplyBytes})),
          std::min(own.reply_bytes, protocol::reply_limit_bytes(theirs))};
}

std::string_view why_no_room(const ClientOptions& options) {
  if (options.pool) return "the worker is full, or draining";
  return "the worker is full, so this client waits for another engine to leave; raise the worker's max_engines to "
         "serve both, or use take_over to evict the only one";
}

}  // namespace

Spec spec_from(const PartialSpec& given, const protocol::Offer& offer) {
  return protocol::overlay(given, offer.spec_for_one_engine());
}

Connector::Connector(const ClientOptions& options, Network& network, std::uint64_t seed)
    : options_(options), network_(&network), random_(seed) {}

void Connector::seek_session(const Spec& spec) {
  options_.spec = spec;
  has_spec_ = true;
  session_.failed_connections = 0;
  next_attempt_at_ = {};
}

void Connector::replace(Session lost, Time now) {
  prefers_projection_ = lost.prefers_projection;
  if (lost.move_on) pool_.avoid(pool_.current(), now);
  if (lost.refused_with != FrameStatus::ok) {
    pool_.set_mismatch(pool_.current(), fmt::format("a STEP was refused with {}", to_string(lost.refused_with)), now);
  }
  session_ = {.id = lost.id,
              .last_seq = lost.last_seq,
              .failed_connections = lost.failed_connections,
              .worker_may_have_changed = lost.worker_may_have_changed};
  back_off();
}

void Connector::back_off() {
  constexpr std::uint32_t kMostDoublings = 16;
  const std::uint32_t failures = session_.failed_connections;
  const Duration longest = failures == 0
                               ? Duration{}
                               : std::min(kFirstBackoff * (1U << std::min(failures - 1, kMostDoublings)), kLastBackoff);
  // The jitter only shortens, so the longest pause stays a bound.
  next_attempt_at_ =
      last_attempt_at_ + Duration{std::uniform_int_distribution(longest.count() * 3 / 4, longest.count())(random_)};
}

Connector::Attempt Connector::attempt(Time now, int cancel_fd) {
  const std::vector<std::string> endpoints = network_->find_workers();
  pool_.update(endpoints);
  // A pool that has shrunk to one worker is still a pool.
  options_.pool |= endpoints.size() > 1;
  if (!options_.pool && pool_.current().empty()) pool_.use(endpoints.front());
  last_attempt_at_ = now;
  next_attempt_at_ = kNever;
  ++session_.failed_connections;

  std::string failures;
  for (const std::string& endpoint : pool_.order(now, random_)) {
    std::string detail;
    if (try_worker(endpoint, now, cancel_fd, detail)) {
      return {has_spec_ ? std::exchange(session_, {}) : Session{}, std::exchange(offer_, {}), false, std::move(detail)};
    }
    failures.append(failures.empty() ? "" : "; ").append(detail);
    session_.worker_may_have_changed = true;
  }
  back_off();
  if (std::string why = pool_.why_none_suits(); !why.empty()) return {.fatal = true, .detail = std::move(why)};
  return {.detail = std::move(failures)};
}

bool Connector::try_worker(const std::string& endpoint, Time now, int cancel_fd, std::string& detail) {
  // A worker that the client has left must not think that its old windows are still good, so it gets a new session.
  const bool is_return = endpoint == pool_.current();
  Session elsewhere{.failed_connections = 1, .worker_may_have_changed = true};
  Session& session = is_return ? session_ : elsewhere;
  while (session.id == 0) session.id = static_cast<std::uint32_t>(random_());
  const bool hurry = is_return && options_.pool && !session_.worker_may_have_changed;
  const Duration timeout =
      hurry ? std::min<Duration>(options_.connect_timeout, kReturnTimeout) : options_.connect_timeout;
  const auto note = [&](const char* cause) { detail.append(detail.empty() ? "" : ": ").append(cause); };
  const Time began = Clock::now();
  try {
    if (has_spec_) {
      open(endpoint, timeout, cancel_fd, session, detail);
    } else {
      transport::Dialed dialed = network_->dial(endpoint, small_link_shape().limits, timeout);
      detail = std::move(dialed.description);
      offer_ = suitable_offer(*dialed.link, {Clock::now() + timeout, cancel_fd});
    }
  } catch (const Mismatch& error) {
    note(error.what());
    pool_.set_mismatch(endpoint, detail, now);
    return false;
  } catch (const std::exception& error) {
    note(error.what());
    pool_.clear_mismatch(endpoint);
    // A refusal costs nothing to ask for again, but silence does.
    if (Clock::now() - began > timeout / 2) pool_.avoid(endpoint, now);
    return false;
  }
  if (!is_return) session_ = std::move(elsewhere);
  pool_.use(endpoint);
  return true;
}

protocol::Offer Connector::suitable_offer(transport::Link& link, const transport::Deadline& deadline) const {
  const std::optional<protocol::Offer> offer = ask_offer(link, deadline);
  if (!offer) throw Mismatch("this worker cannot tell its spec; upgrade it, or give the client the whole spec");
  if (!options_.ask_for_spec) return *offer;
  const std::string why = protocol::describe_mismatch(*offer, spec_from(*options_.ask_for_spec, *offer), options_.mode);
  if (!why.empty()) throw Mismatch(why);
  return *offer;
}

void Connector::open(const std::string& endpoint, Duration timeout, int cancel_fd, Session& session,
                     std::string& detail) {
  // A link's limits are fixed when it is dialed, and a worker refuses any above its own.
  constexpr MessageLimits kUsualLimits{protocol::kUsualRequestBytes, protocol::kUsualReplyBytes};
  transport::Dialed dialed = network_->dial(endpoint, kUsualLimits, timeout);
  detail = dialed.description;
  const std::optional<protocol::Offer> offer = ask_offer(*dialed.link, {Clock::now() + timeout, cancel_fd});
  const Spec spec = offer ? fitted(options_, *offer) : options_.spec;
  if (const MessageLimits limits = limits_for(spec.geometry, offer); limits != kUsualLimits) {
    dialed.link.reset();
    detail.clear();
    dialed = network_->dial(endpoint, limits, timeout);
    detail = dialed.description;
  }
  greet(*dialed.link, spec, offer, session, {Clock::now() + timeout, cancel_fd});
  session.link = std::move(dialed.link);
}

Bytes Connector::send_hello(transport::Link& link, const Spec& spec, Session& session,
                            const transport::Deadline& deadline) const {
  std::vector<std::byte> message =
      protocol::make_hello(spec, options_.mode, options_.name, extensions_for(options_), session.format.states);
  const protocol::Header request{.op = protocol::Op::hello,
                                 .seq = ++session.last_seq,
                                 .session = session.id,
                                 .body_bytes = static_cast<std::uint32_t>(message.size())};
  message.insert(message.begin(), bytes_of(request).begin(), bytes_of(request).end());
  const Bytes reply = link.call({static_cast<std::uint16_t>(request.op), request.seq, message, {}}, deadline);
  if (!reply_header(reply, request)) throw std::runtime_error("the reply to HELLO is not dspark-v1");
  return reply;
}

void Connector::greet(transport::Link& link, Spec spec, const std::optional<protocol::Offer>& offer, Session& session,
                      const transport::Deadline& deadline) {
  const Geometry& geometry = spec.geometry;
  const std::size_t request_bytes = link.limits().request_bytes;
  const std::size_t prefix_bytes = protocol::max_step_prefix_bytes(geometry.max_slots);
  if (request_bytes < prefix_bytes + RowFormat::of(geometry).row_bytes()) {
    throw Mismatch("max_req is too small for one row; raise it or leave it out");
  }

  constexpr std::size_t kBodyAt = sizeof(protocol::Header);
  session.worker_offers_projection = offer && offer->offers_projection;
  const bool projects = prefers_projection_ && session.worker_offers_projection;
  session.format = RowFormat::of(geometry, projects ? RowFormat::States::projection : RowFormat::States::taps);
  Bytes reply = send_hello(link, spec, session, deadline);
  const auto& given = options_.ask_for_spec;
  if (load<protocol::Header>(reply).status == FrameStatus::identity_mismatch && given &&
      reply.size() >= kBodyAt + sizeof(protocol::HelloReply)) {
    // The caller left the weights to the worker, so new ones will do. The second HELLO checks all the rest.
    const auto worker = load<protocol::HelloReply>(reply, kBodyAt);
    options_.spec.identity = spec.identity = given->identity.value_or(worker.identity);
    options_.spec.markov_identity = spec.markov_identity = given->markov_identity.value_or(worker.markov_identity);
    reply = send_hello(link, spec, session, deadline);
  }

  const FrameStatus status = load<protocol::Header>(reply).status;
  const Bytes body = reply.subspan(kBodyAt);
  const bool described = body.size() >= sizeof(protocol::HelloReply);
  const auto worker = described ? load<protocol::HelloReply>(body) : protocol::HelloReply{};
  if (described && offer &&
      session.worker_offers_projection != ((worker.capabilities & protocol::kCanProjected) != 0)) {
    throw std::runtime_error("the worker's drafter has just changed");
  }
  if (is_fatal(status)) {
    // The reply to a HELLO has only some of the fields, and an offer has them all.
    const std::string cause = !described ? ""
                              : offer && worker.protocol == protocol::kVersion
                                  ? protocol::describe_mismatch(*offer, spec, options_.mode)
                                  : protocol::describe_mismatch(worker, spec, options_.mode);
    throw Mismatch(fmt::format("HELLO was refused with {}: {}", to_string(status),
                               cause.empty() ? "the worker's log names the field" : cause));
  }
  if (status == FrameStatus::stale_seq) session.id = 0;
  if (status == FrameStatus::capacity) throw std::runtime_error(std::string(why_no_room(options_)));
  if (status != FrameStatus::ok || !described) {
    throw std::runtime_error(fmt::format("HELLO was answered {}", to_string(status)));
  }
  if (const std::string mismatch = protocol::describe_mismatch(worker, spec, options_.mode); !mismatch.empty()) {
    throw Mismatch(mismatch);
  }

  session.pooled = options_.pool;
  session.identity = worker.identity;
  session.markov_identity = worker.markov_identity;
  const bool extended = body.size() >= sizeof worker + sizeof(protocol::ExtensionsReply);
  const auto extensions = extended ? load<protocol::ExtensionsReply>(body, sizeof worker) : protocol::ExtensionsReply{};
  session.extensions = extensions.granted;
  session.windows_kept.reset();
  if (session.has(protocol::kKeptWindows)) session.windows_kept = extensions.windows_kept == 1;
  session.max_slots = geometry.max_slots;
  session.window = geometry.window;
  // A worker that knows deadlines cuts a step into batches by itself.
  const bool user_limits_rows =
      given ? given->max_rows.has_value() : offer && geometry.max_rows < offer->spec.geometry.max_rows;
  const bool limits_rows = !session.has(protocol::kDeadlines) || user_limits_rows;
  session.row_limit = static_cast<std::uint32_t>(std::min<std::size_t>(
      limits_rows ? geometry.max_rows : SIZE_MAX, (request_bytes - prefix_bytes) / session.format.row_bytes()));
  // After the HELLO, so that a change of the worker's weights from here on ends the session.
  if (projects)
    projection_ = fetch_projection(link, geometry, projection_, options_.connect_timeout, deadline.cancel_fd);
  session.projection = projects ? projection_ : nullptr;
}

}  // namespace dspark::client
