#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "residency.h"

#define MUST(condition) \
	do { \
		if (!(condition)) { \
			fprintf(stderr, "%s:%d: %s (last error: %s)\n", __FILE__, __LINE__, #condition, rsd_error()); \
			exit(1); \
		} \
	} while (0)
#define OK(call) MUST((call) == RSD_OK)
#define FAILS(call, code, text) MUST((call) == (code) && strstr(rsd_error(), text))
