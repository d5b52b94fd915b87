#include "tools/probe.hpp"

#include "tools/bare_connection.hpp"
#include "tools/rows.hpp"

namespace dspark::tools {
namespace {

ProbeReport time_pings(const Remote& remote, std::uint32_t count) {
  BareConnection connection(remote);
  std::string endpoint = connection.connect();
  std::vector<Duration> times(count);
  for (Duration& time : times) time = connection.ping();
  return {std::move(endpoint), Latency(std::move(times)), connection.ask_offer()};
}

ProbeReport::Session draft_once(const Remote& remote) {
  Client client(remote.client_options("dsparkd-probe"));
  await_session(client, remote.timeout);
  client.admit(0);
  fill_rows(client.append(0, 0, 1), 0);
  const Ask ask{.anchor_token = 0, .sample = remote.mode == Mode::sampled};
  const Round& round = client.draft({&ask, 1});
  require_drafts(client, round);
  const Drafts& drafts = round.drafts.front();
  const std::optional<std::string> stats = client.worker_stats();
  if (!stats) throw std::runtime_error(std::string(client.status().last_failure));
  return {{drafts.ids.begin(), drafts.ids.end()},
          {drafts.confidences.begin(), drafts.confidences.end()},
          round.worker_us,
          *stats};
}

}  // namespace

ProbeReport probe(Remote remote, const ProbeOptions& options) {
  ProbeReport report = time_pings(remote, options.count);
  remote.spec = session_spec(remote.given, report.offer);
  if (options.hello) report.session = draft_once(remote);
  return report;
}

}  // namespace dspark::tools
