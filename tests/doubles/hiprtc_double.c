// A libhiprtc.so that "compiles" to the least that hip_double.c takes for a kernel with no arguments.
// DOUBLE_HIPRTC makes it fail or segv.
#include <elf.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

static const struct { Elf64_Ehdr header; char metadata[64]; } code = {
    {.e_ident = ELFMAG, .e_machine = EM_AMDGPU, .e_shoff = sizeof code}, ".args specmgr_flush_instructions.kd"};

int hiprtcCreateProgram(void **out) { *out = (void *)&code; return 0; }
int hiprtcGetCodeSize(void *program, size_t *out) { *out = sizeof code; return 0; }
int hiprtcGetCode(void *program, char *out) { memcpy(out, &code, sizeof code); return 0; }
int hiprtcCompileProgram() {
  const char *fault = getenv("DOUBLE_HIPRTC");
  if (fault && !strcmp(fault, "segv")) raise(SIGSEGV);
  return fault ? 6 : 0;  // HIPRTC_ERROR_COMPILATION
}
