// Package fuzz tries to break the tracker through its exported API. It has only
// tests, which by default are seeded and brief.
//
// One list of operations runs against a per-byte model that shares no code with
// the library. It is driven in several ways:
//
//   - TestModelOnSim and TestModelOnOpenCL draw from rapid, so failures shrink.
//     TestModelUniformly draws from a seed, and FuzzTracker from a fuzzer's bytes.
//   - TestFaults repeats a workload, failing each driver call in turn, losing the
//     device at it, or cancelling each wait. TestLossBetweenOperations loses a
//     device after each operation.
//   - TestPatterns and TestPatternsUnderFaults add runs of related accesses: growing
//     ranges, sliding windows, tiles, halos, rows by index, large sets and long queues of events.
//   - TestBrokenPromises fails each write-back in turn, while Async leases are
//     queued for the block of the replica that it would have saved.
//
// TestModelOnDisk and TestFaultsOnDisk add files at odd offsets, a spill file and a
// small budget on the host. So do TestStressOnDisk and TestSoak, below.
//
// TestViewsThroughEveryCall gives a view to each call that takes an access, those of package
// task too, and then reads the bytes inside and outside it.
//
// TestLargeCopies does the same for copies that are staged or relayed in pieces,
// with elements wider than a byte.
//
// The other tests are concurrent, so a seed fixes what each goroutine chooses but
// not the schedule:
//
//   - TestStress has many goroutines under a tight budget, and a watchdog.
//   - TestHistoriesAreLinearizable races acquires with eviction and teardown.
//   - TestWriterGetsThroughAStreamOfReaders has readers that never leave a gap.
//   - TestSoak has 64 goroutines, two OpenCL devices and a budget of a tenth of
//     the data. It watches the Go heap, the process's size, and the live
//     allocations, queues and pins.
//
// TestStress also shares buffers and budgets with a stand-in for another process, and
// TestStressOverTwoSharedBudgets has several trackers compete for real ones.
// TestChainsKeepTheirOrder checks the chains that package task runs as one batch.
// The directory interleave does fix the schedule, and tries them all.
//
// To run them for longer:
//
//	go test ./fuzz -run 'OnSim|OnOpenCL' -rapid.checks 10000 -rapid.seed 0
//	go test ./fuzz -race -timeout 0 -seed 1000 -scale 50
//	fuzz/long 10m
//	go test ./fuzz -run Soak -v -timeout 0 -soak 10m
//
// A rapid seed of 0 is a random one. Other failures name their seed as a subtest,
// which -seed repeats. The binary from go test -c needs no files beside it.
package fuzz
