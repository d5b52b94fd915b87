#include "client/session.hpp"

namespace dspark::client {

std::string_view Session::find_trouble(Time now) {
  if (!late_reply_due) return link->has_hung_up() ? kWorkerClosedLink : "";
  const transport::Progress progress = link->receive_some();
  if (progress == transport::Progress::failed) return kWorkerClosedLink;
  if (progress == transport::Progress::pending) return now < *late_reply_due ? "" : "a late reply never came";
  late_reply_due.reset();
  return {};
}

}  // namespace dspark::client
