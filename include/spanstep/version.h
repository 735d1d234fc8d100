/* The version and the export macro, shared by the C and C++ interfaces. */
#ifndef SPANSTEP_VERSION_H
#define SPANSTEP_VERSION_H

#define SPANSTEP_VERSION "0.5.0"
#define SPANSTEP_VERSION_MAJOR 0
#define SPANSTEP_VERSION_MINOR 5
#define SPANSTEP_VERSION_PATCH 0

#if defined(__GNUC__) && !defined(_WIN32)
#define SPANSTEP_API __attribute__((visibility("default")))
#else
#define SPANSTEP_API
#endif

#endif
