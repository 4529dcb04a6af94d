// A mock of hiprtc or NVRTC, as -DKIND says. With -DBACKEND="text" it is the library that does their compiling.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#ifdef BACKEND
extern "C" const char* backend() { return BACKEND; }
#else
#define JOIN(kind, name) extern "C" int kind##name
#define EXPAND(kind, name) JOIN(kind, name)
#define FUNCTION(name) EXPAND(KIND, name)

// Like the real ones, it opens its backend by a name that no file has, and only once it compiles.
static const char* binary() { return ((const char* (*)())dlsym(dlopen("libbackend.so.3", RTLD_NOW), "backend"))(); }

FUNCTION(Version)(int* major, int* minor) { return *major = 9, *minor = 0; }
FUNCTION(CreateProgram)() { return 0; }
FUNCTION(DestroyProgram)() { return 0; }
FUNCTION(GetProgramLogSize)() { return 0; }
FUNCTION(GetProgramLog)() { return 0; }
FUNCTION(GetCodeSize)(void*, size_t* size) { return *size = strlen(binary()), 0; }
FUNCTION(GetCode)(void*, char* into) { return strcpy(into, binary()), 0; }
FUNCTION(GetCUBINSize)(void*, size_t* size) { return *size = strlen(binary()), 0; }
FUNCTION(GetCUBIN)(void*, char* into) { return strcpy(into, binary()), 0; }

FUNCTION(CompileProgram)(void*, int, const char** flags) {
  if (strstr(flags[0], "gfx950")) _Exit(1);
  return strstr(flags[0], "sm_100") != nullptr;
}
#endif
