package shm

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"hash/crc32"
	"strings"
	"testing"
)

var sample = Header{Kind: Buffer, Size: 0x0102030, Elem: 4, Count: 1000}

// A change here is a new format, and needs a new version.
func TestHeaderIsGolden(t *testing.T) {
	const golden = "52455349444e4359 01000000 01000000 3020100000000000 0400000000000000 e803000000000000 dab982ff"
	if got := hex.EncodeToString(sample.encode()); got != strings.ReplaceAll(golden, " ", "") {
		t.Errorf("got %s", got)
	}
	if got, want := [...]int{membersAt, bellAt, sleepersAt, Body, holdLock, nameLock, seatLocks, Seats, int(Feed), int(Budget)},
		[...]int{64, 128, 136, 192, 0, 1, 2, 64, 2, 3}; got != want {
		t.Errorf("got %v, want %v", got, want)
	}
}

// A program that reads only version 1 refuses any other before it looks at the kind.
func TestOnlyABufferOnADeviceHasVersion2(t *testing.T) {
	for kind, want := range map[Kind]string{Feed: "0100000002000000", Budget: "0100000003000000", DeviceBuffer: "0200000004000000"} {
		h := Header{Kind: kind, Size: 8192}
		if got, err := decode(h.encode(), h.Size); err != nil || got != h || hex.EncodeToString(h.encode()[8:16]) != want {
			t.Errorf("a %v is %x, which gives %+v and %v", kind, h.encode(), got, err)
		}
	}
	if keepLock != 66 || tallyLock != 67 || maxPledge != 1<<42 {
		t.Error("a lock has moved")
	}
}

func TestDecodeRefuses(t *testing.T) {
	with := func(at int, v byte) []byte {
		b := sample.encode()
		b[at] = v
		return b
	}
	for name, c := range map[string]struct {
		b    []byte
		size int64
		want error
		says string
	}{
		"empty":        {nil, 0, ErrFormat, "truncated"},
		"short header": {sample.encode()[:30], 30, ErrFormat, "truncated"},
		"short body":   {sample.encode(), sample.Size - 1, ErrFormat, "truncated"},
		"foreign":      {[]byte("#!/bin/sh\n"), 10, ErrFormat, "starts with"},
		"newer":        {with(8, 2), sample.Size, ErrVersion, "has 2"},
		"flipped bit":  {with(24, 5), sample.Size, ErrFormat, "checksum"},
		"no kind":      {Header{Size: 4096}.encode(), 4096, ErrFormat, "impossible"},
		"no body":      {Header{Kind: Feed, Size: 8}.encode(), 4096, ErrFormat, "impossible"},
	} {
		if _, err := decode(c.b, c.size); !errors.Is(err, c.want) || !strings.Contains(err.Error(), c.says) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func FuzzHeader(f *testing.F) {
	f.Add(sample.encode(), sample.Size, false)
	f.Add(Header{Kind: Budget, Size: 4096, Count: -1}.encode(), int64(4096), true)
	f.Add([]byte(magic), int64(8), false)
	f.Fuzz(func(t *testing.T, b []byte, size int64, seal bool) {
		if seal && len(b) >= headerSize { // or the checksum would hide the fields from the fuzzer
			b = binary.LittleEndian.AppendUint32(b[:40:40], crc32.ChecksumIEEE(b[:40]))
		}
		h, err := decode(b, size)
		switch {
		case err != nil && !errors.Is(err, ErrFormat) && !errors.Is(err, ErrVersion):
			t.Errorf("untyped error %v", err)
		case err == nil && (!bytes.HasPrefix(b, h.encode()) || h.Size > size || h.Size < Body || h.Elem < 0 || h.Count < 0):
			t.Errorf("accepted %+v from %x in a file of %d B", h, b, size)
		}
	})
}
