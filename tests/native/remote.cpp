// Runs calls that arrive on standard input, for builds that can't be loaded into Python: sanitised ones, and those
// for another CPU. Each tensor gets an allocation of exactly its span, so a sanitiser sees any access past it.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "call.h"

using fastdecode::Call;
using fastdecode::Index;

extern "C" int fastdecode_run(const Call* calls, Index count, Index threads, double* seconds);

int main() {
  constexpr int kTensors = sizeof(Call::tensors) / sizeof(Call::tensors[0]);
  struct {
    Call call;
    Index threads, bytes[kTensors];
  } request;
  while (std::fread(&request, sizeof request, 1, stdin)) {
    std::vector<std::vector<char>> memory(kTensors);
    for (int i = 0; i < kTensors; ++i) {
      if (!request.bytes[i]) continue;
      memory[i].resize(request.bytes[i]);
      if (!std::fread(memory[i].data(), request.bytes[i], 1, stdin)) return 1;
      request.call.tensors[i].data = memory[i].data();
    }
    if (fastdecode_run(&request.call, 1, request.threads, nullptr)) return 1;
    for (const auto& block : memory) {
      if (!block.empty()) std::fwrite(block.data(), block.size(), 1, stdout);
    }
    std::fflush(stdout);
  }
}
