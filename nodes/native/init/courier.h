/* The main process of a lasting shell's command.
 *
 * A running shell cannot be handed new pipes, but it can open another process's through /proc. So
 * the courier holds the command's text and stdio, tells the shell to run the one on the other, and
 * exits with the status that the shell sends back. To the rest of the init it is a plain process.
 */
#pragma once
#include "base.h"

#include <signal.h>

#define COURIER_NAME "dsec-courier"
/* To a courier: get the shell back to its prompt. It closes `news` once the shell has been told
 * to stop. Were the command's processes killed before that, the shell would run the rest of it. */
#define SIGNAL_ABORT SIGUSR1

/* A courier writes one byte to `news` once the shell has begun the command. Only from then on may
 * the shell be sent SIGINT, and the courier must get one too. */

/* Executes the init's binary afresh: the shell may look into a courier, so it must not be a copy
 * of the init's memory. From then on it is the workload's to tamper with, and holds nothing that
 * the init trusts. `shell_input` is what the shell reads. Returns only on failure, and `*report`,
 * which the exec would have closed, may then have another number. */
void courier_exec(pid_t shell, int shell_input, int news, int *report, const char *text);
int courier_main(pid_t shell);
