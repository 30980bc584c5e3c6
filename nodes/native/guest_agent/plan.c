/* A guest's sandbox is built by the same code as a container. */
#include "../launcher/builtins.c"
#include "../launcher/plan.c"
