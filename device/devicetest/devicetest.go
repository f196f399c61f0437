// Package devicetest checks a backend against the contract of package device.
package devicetest

import (
	"testing"
	"time"

	"github.com/residency/residency/device"
)

// Check runs the conformance tests as subtests of t.
//
// It calls open twice, for two separate devices that may be the same hardware,
// and closes both. Each needs 32 MiB of free memory. Kernels are checked in every
// language that Info lists. No result depends on speed, except that a wait of a
// minute counts as a hang.
func Check(t *testing.T, open func(t *testing.T) device.Device) {
	t.Helper()
	runCases(t, open, cases)
}

func runCases(t *testing.T, open func(t *testing.T) device.Device, cases func(device.Info) []testCase) {
	t.Helper()
	s := &suite{patience: time.Minute, programs: map[*language]device.Program{}}
	for _, d := range []*device.Device{&s.dev, &s.other} {
		if *d = open(t); *d == nil {
			t.Fatal("open returned no device")
		}
		defer func() {
			if err := (*d).Close(); err != nil {
				t.Errorf("Close: %v", err)
			}
		}()
	}
	s.info = s.dev.Info()
	t.Logf("checking %s (%s)", s.info.Name, s.info.Backend)
	for _, c := range cases(s.info) {
		t.Run(c.name, func(t *testing.T) { s.run(t, c.check) })
	}
}

type testCase struct {
	name  string
	check func(*env)
}

func cases(info device.Info) []testCase {
	all := []testCase{
		{"Info", checkInfo},
		{"Alloc", checkAlloc},
		{"Shared", checkShared},
		{"Gauge", checkGauge},
		{"Granularity", checkGranularity},
		{"Copy", checkCopy},
		{"CopyRows", checkCopyRows},
		{"CopyWithinAllocation", checkCopyWithin},
		{"CopyFromPeer", checkPeer},
		{"Fill", checkFill},
		{"ZeroSizes", checkZeroSizes},
		{"Pin", checkPin},
		{"HostMemoryKeptAlive", checkKeptAlive},
		{"QueueOrder", checkQueueOrder},
		{"Mark", checkMark},
		{"AfterAcrossQueues", checkAfterQueues},
		{"AfterAcrossDevices", checkAfterDevices},
		{"AfterOwnEvent", checkAfterOwn},
		{"AfterFailedEvent", checkAfterFailed},
		{"SlicesNotKept", checkSlicesNotKept},
		{"WaitCancelled", checkWaitCancelled},
		{"PollAlone", checkPoll},
		{"UnsupportedSource", checkUnsupported},
		{"ForeignNative", checkForeignNative},
	}
	for _, l := range languages {
		if info.Languages&l.bit == 0 {
			continue
		}
		for _, c := range kernelCases {
			all = append(all, testCase{l.name + "/" + c.name, func(e *env) { e.lang = l; c.check(e) }})
		}
	}
	return append(all,
		testCase{"ConcurrentWritersAligned", func(e *env) { checkWriters(e, max(info.Align, 256)) }},
		testCase{"ConcurrentWritersUnaligned", func(e *env) { checkWriters(e, 61) }},
		testCase{"BadMemory", checkBadMemory},
		testCase{"BadCopy", checkBadCopy},
		testCase{"BadLaunch", checkBadLaunch},
		testCase{"QueueClose", checkQueueClose},
		testCase{"DeviceClose", checkDeviceClose}, // last: it closes the other device
	)
}
