/* interface.h, with the types that it needs. Its functions are the only ones exported. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)
#include "interface.h"
#pragma GCC visibility pop
