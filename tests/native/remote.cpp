// Runs calls that arrive on standard input, for builds that can't be loaded into Python: sanitised ones, and those
// for another CPU. Each tensor gets an allocation of exactly its span, so a sanitiser sees any access past it.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "call.h"

using fastdecode::Call;
using fastdecode::Index;

extern "C" int fastdecode_run(const Call* calls, Index count, Index threads, double* seconds);
extern "C" int fastdecode_supports(const char* variant);

int main() {
  fastdecode_supports("amx");  // asking is what enables it
  Index threads, count;
  while (std::fread(&threads, sizeof threads, 1, stdin) && std::fread(&count, sizeof count, 1, stdin)) {
    std::vector<Index> bytes(count);
    std::vector<char> encoded(sizeof(Call) + count * sizeof(fastdecode::Tensor));
    if (!std::fread(bytes.data(), sizeof(Index), count, stdin)) return 1;
    if (!std::fread(encoded.data(), encoded.size(), 1, stdin)) return 1;
    Call* call = reinterpret_cast<Call*>(encoded.data());
    std::vector<std::vector<char>> memory(count);
    for (Index i = 0; i < count; ++i) {
      if (!bytes[i]) continue;
      memory[i].resize(bytes[i]);
      if (!std::fread(memory[i].data(), bytes[i], 1, stdin)) return 1;
      call->tensors[i].data = memory[i].data();
    }
    if (fastdecode_run(call, 1, threads, nullptr)) return 1;
    for (const auto& block : memory) {
      if (!block.empty()) std::fwrite(block.data(), block.size(), 1, stdout);
    }
    std::fflush(stdout);
  }
}
