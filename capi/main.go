// Command capi is the library for C programs, which residency.h declares and docs/c.md describes:
//
//	go build -buildmode=c-shared -o libresidency.so ./capi
//
// That needs cgo, on Linux or macOS. Otherwise this package is empty.
package main

// A call goes from entry.c to the Go function of the same name, which checks and converts its
// arguments. What takes more than one call of the tracker is in the packages under internal.

func main() {}
