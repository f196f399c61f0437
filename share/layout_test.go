package share

import (
	"bytes"
	"errors"
	"reflect"
	"testing"
	"unsafe"

	"github.com/residency/residency/internal/shm"
	"github.com/residency/residency/internal/testdev"
)

// A change here is a new format, and needs a new version.
func TestFormatIsGolden(t *testing.T) {
	want := layout{
		Header: shm.Header{Kind: shm.Buffer, Size: 54464512, Elem: 4, Count: 1000000},
		lostAt: 4005888, seatsAt: 4132864, seatSize: 786432, cellsAt: 129064, levels: []int64{15625, 245, 4, 1},
	}
	if got := testdev.Must(layOut(shm.Buffer, 4, 1000000))(t); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v", got)
	}
	var a account
	got := []uintptr{
		everLostAt, damagedAt, topAt, usedAt, uintptr(reading), uintptr(asking), uintptr(writing), publisherAt, lengthAt, logAt, ticketsAt, accountsAt,
		unsafe.Offsetof(a.share), unsafe.Offsetof(a.want), unsafe.Offsetof(a.ticket), unsafe.Offsetof(a.evicted), unsafe.Sizeof(a),
	}
	if !reflect.DeepEqual(got, []uintptr{192, 200, 0, 8, 1, 2, 3, 192, 200, 4096, 192, 256, 0, 8, 16, 24, 32}) {
		t.Errorf("got %v", got)
	}
	if got := (result{"ab", true, "xyz"}).encode(); string(got) != "\x02\x00\x01\x00\x03\x00abxyz" {
		t.Errorf("got %q", got)
	}
}

func FuzzLayout(f *testing.F) {
	f.Add(int64(4), int64(1000), int64(0))
	f.Add(int64(1), int64(0), int64(0))
	f.Add(int64(1<<62), int64(4), int64(4096))
	f.Fuzz(func(t *testing.T, elem, count, size int64) {
		if sound, err := layOut(shm.Buffer, elem, count); err == nil {
			size += sound.Size
		}
		l, err := layoutOf(shm.Header{Kind: shm.Buffer, Size: size, Elem: elem, Count: count}, shm.Buffer, elem)
		if err != nil {
			testdev.Is(t, "a refusal", err, ErrFormat)
		} else if l.lostAt-dataAt < elem*count || 8*(l.seatsAt-l.lostAt) < count || l.seatAt(shm.Seats) != size {
			t.Errorf("accepted %+v", l)
		}
	})
}

func FuzzResults(f *testing.F) {
	two := append(result{work: "a"}.encode(), result{"b", true, "why"}.encode()...)
	f.Add(two, int64(len(two)))
	f.Add(two[:9], int64(len(two)))
	f.Add(two, int64(9))
	f.Fuzz(func(t *testing.T, log []byte, n int64) {
		var again []byte
		err := readResults(bytes.NewReader(log), max(n, 0), func(r result) { again = append(again, r.encode()...) })
		if !bytes.HasPrefix(log, again) || err == nil && int64(len(again)) != max(n, 0) || err != nil && !errors.Is(err, ErrFormat) {
			t.Errorf("read %q from %d B of %q: %v", again, n, log, err)
		}
	})
}

func TestFormatOnADeviceIsGolden(t *testing.T) {
	want := layout{
		Header:  shm.Header{Kind: shm.DeviceBuffer, Size: 8192, Elem: 4, Count: 1000000},
		seatsAt: 126976, seatSize: 786432, cellsAt: 129064, levels: []int64{15625, 245, 4, 1},
	}
	if got := testdev.Must(layOut(shm.DeviceBuffer, 4, 1000000))(t); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v", got)
	}
	var p place
	got := []uintptr{
		unfinishedAt, namespacesAt, cardAt, placesAt, unsafe.Offsetof(p.start), unsafe.Offsetof(p.token), unsafe.Sizeof(p),
		memoryFile, tablesFile, pledgeFile, shm.PledgeSeat,
	}
	if !reflect.DeepEqual(got, []uintptr{16, 256, 1024, 4096, 8, 16, 24, 0, 1, 2, 63}) {
		t.Errorf("got %v", got)
	}
}
