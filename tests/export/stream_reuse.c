// Prints how often a queue has waited after each of four calls, whose streams all have one handle.
#include "driver.h"

static unsigned long long identity = 7;
static int waits;

static int get_id(void *stream, unsigned long long *found) { return *found = identity, 0; }
static int is_capturing(void *stream, int *status) { return *status = 0; }
static int wait_event(void *stream, void *event, unsigned flags) { return ++waits, 0; }
static int record(void *event, void *stream) { return 0; }

static void call(tr_queue *queue) {
  if (!tr_begin(queue, &identity) && !tr_end(queue)) printf("%d ", waits);
}

int main(void) {
  tr_queue queue = {0};
  cu = (struct tr_driver){.StreamGetId = get_id, .StreamIsCapturing = is_capturing, .StreamWaitEvent = wait_event, .EventRecord = record};
  call(&queue);
  call(&queue);
  ++identity;
  call(&queue);
  cu.StreamGetId = NULL;  // As before CUDA 12.
  call(&queue);
}
