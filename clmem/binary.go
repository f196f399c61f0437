package clmem

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"hash/crc32"

	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/cl"
	"github.com/residency/residency/internal/stream"
)

// A saved binary is, in order: magic, a CRC-32 of the rest, a label in JSON, a newline,
// and the driver's own bytes. Drivers crash on a binary that is damaged or not theirs,
// so the label and the checksum keep such a one from them.
//
// A binary without the magic is bare: the driver's bytes alone, as other tools and
// the first release save them.
const magic = "residency clmem 1\n"

// A label says what a driver's binary does not.
type label struct {
	Maker  string                       // as driver.maker
	Params map[string][]check.ParamKind // by kernel
	Types  map[string][]valueType       `json:",omitempty"` // likewise; older labels lack it
}

func (l label) add(kernel string, params []param) {
	kinds, types := make([]check.ParamKind, len(params)), make([]valueType, len(params))
	for i, p := range params {
		kinds[i], types[i] = p.kind, p.valueType
	}
	l.Params[kernel], l.Types[kernel] = kinds, types
}

func (l label) params(kernel string) []param {
	params, types := make([]param, len(l.Params[kernel])), l.Types[kernel]
	for i := range params {
		if params[i].kind = l.Params[kernel][i]; i < len(types) {
			params[i].valueType = types[i]
		}
	}
	return params
}

func (l label) pack(bare []byte) []byte {
	body, _ := json.Marshal(l) // strings cannot fail, and their newlines are escaped
	body = append(append(body, '\n'), bare...)
	return append(binary.LittleEndian.AppendUint32([]byte(magic), crc32.ChecksumIEEE(body)), body...)
}

var errDamaged = stream.Invalid("the binary is damaged")

// unpack takes what follows the magic.
func unpack(saved []byte) (l label, bare []byte, err error) {
	if len(saved) < crc32.Size || binary.LittleEndian.Uint32(saved) != crc32.ChecksumIEEE(saved[crc32.Size:]) {
		return l, nil, errDamaged
	}
	text, bare, _ := bytes.Cut(saved[crc32.Size:], []byte{'\n'})
	if json.Unmarshal(text, &l) != nil {
		return l, nil, errDamaged
	}
	return l, bare, nil
}

// save returns the module as a binary with a label.
func (m *module) save() ([]byte, error) {
	bare, err1 := m.handle.Binary(m.driver.id)
	names, err2 := m.handle.KernelNames()
	if err := errors.Join(err1, err2); err != nil {
		return nil, err
	}
	l := label{Maker: m.driver.maker, Params: map[string][]check.ParamKind{}, Types: map[string][]valueType{}}
	for _, name := range names {
		err := m.withKernel(name, func(k cl.Kernel) error {
			params, err := m.params(name, k)
			l.add(name, params)
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	return l.pack(bare), nil
}

// admit returns the parts of a binary, unless it may not be given to the driver.
func (d *driver) admit(saved []byte) (label, []byte, error) {
	rest, labelled := bytes.CutPrefix(saved, []byte(magic))
	if !labelled {
		return label{}, saved, d.admitBare(saved)
	}
	l, bare, err := unpack(rest)
	if err == nil && l.Maker != d.maker {
		err = stream.Invalid("the binary is from %s, not %s", l.Maker, d.maker)
	}
	return l, bare, err
}

// admitBare leaves a driver to judge a bare binary if it can. For one that cannot, it
// compares the first word, which names the format, with that of a fresh binary.
func (d *driver) admitBare(bare []byte) error {
	if !d.traits.trusting {
		return nil
	}
	m, err := d.compile("__kernel void sample(void) {}", "")
	if err != nil {
		return err
	}
	sample, err := m.handle.Binary(d.id)
	if err := errors.Join(err, m.Release()); err != nil {
		return err
	}
	if !bytes.HasPrefix(bare, sample[:min(len(sample), 4)]) {
		return stream.Invalid("the binary is not from %s", d.maker)
	}
	return nil
}
