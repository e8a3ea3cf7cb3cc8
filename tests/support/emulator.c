// Runs one call of a native kernel on the buffers in a file, which it changes in place. See emulator.py.

#include <fcntl.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#include "xla/ffi/api/c_api.h"

#define MOST 32

struct Call {
  int64_t threads, arguments, results;
  struct { int64_t offset, rank, dims[6]; } buffers[MOST];
};

_Alignas(128) int64_t headrace_crew[SHARED_WORDS];
uint8_t headrace_stray[STRAY_BYTES];
void headrace_hire(int64_t helpers);
int64_t handler(XLA_FFI_CallFrame *frame);

int main(int argc, char **argv) {
  int file = open(argv[1], O_RDWR);
  struct Call *call = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  XLA_FFI_Buffer buffers[MOST] = {0};
  void *listed[MOST];
  for (int i = 0; i < call->arguments + call->results; i++) {
    buffers[i].data = (char *)call + call->buffers[i].offset;
    buffers[i].rank = call->buffers[i].rank;
    buffers[i].dims = call->buffers[i].dims;
    listed[i] = &buffers[i];
  }
  XLA_FFI_Scalar threads = {.value = &call->threads};
  void *attributes[] = {&threads};
  XLA_FFI_CallFrame frame = {.args.args = listed, .rets.rets = listed + call->arguments, .attrs.attrs = attributes};
  headrace_hire(call->threads - 1);
  handler(&frame);
  return headrace_stray[0];
}
