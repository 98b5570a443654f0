/* Which sources this build was made from. See digest.py. */
#include <stdint.h>

uint32_t sources_digest(void) { return SOURCES_DIGEST; }
