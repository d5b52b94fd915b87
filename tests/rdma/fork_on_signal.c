// Preloaded into a worker, makes it fork on SIGUSR1, as a drafter in its process might. The child lives as long as it.
#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

static void fork_idle_child(int number) {
  (void)number;
  if (fork() != 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  static const char kLine[] = "forked\n";
  if (write(STDERR_FILENO, kLine, sizeof kLine - 1) < 0) _exit(1);
  for (;;) pause();
}

__attribute__((constructor)) static void install(void) {
  sigaction(SIGUSR1, &(struct sigaction){.sa_handler = fork_idle_child, .sa_flags = SA_RESTART}, NULL);
}
